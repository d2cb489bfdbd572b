//! The packages, built as a distribution builds them.

/// `$J` is the option for the number of jobs, and `$NINJA_J` the same for a ninja with no jobserver.
pub struct Package {
    /// Debian's name for its source.
    pub name: &'static str,
    pub script: &'static str,
}

/// Debian's packages of what the scripts need.
pub const TOOLS: &str = "build-essential dpkg-dev cmake meson ninja-build libfmt-dev \
    librust-ansi-term-dev librust-atty-dev librust-clap-2-dev librust-libc-dev";

pub const PACKAGES: [Package; 13] = [
    Package { name: "bzip2", script: "make $J" },
    Package { name: "hello", script: "./configure; make $J; make $J check" },
    Package { name: "zlib", script: "./configure; make $J; make $J check" },
    Package { name: "lz4", script: "make $J lz4" },
    Package {
        name: "libyaml",
        script: "cmake -B b -DCMAKE_BUILD_TYPE=Release; make -C b $J; ctest --test-dir b",
    },
    Package {
        name: "tinyxml2",
        script: "meson setup --buildtype=debugoptimized b; ninja -C b $NINJA_J; meson test -C b",
    },
    Package {
        name: "pugixml",
        script: "cmake -B b -DCMAKE_BUILD_TYPE=RelWithDebInfo; make -C b $J",
    },
    Package {
        name: "libjsoncpp",
        script: "meson setup --buildtype=debugoptimized b; ninja -C b $NINJA_J; meson test -C b unittest_jsoncpp_test",
    },
    Package {
        name: "spdlog",
        script: "cmake -B b -G Ninja -DCMAKE_BUILD_TYPE=RelWithDebInfo -DSPDLOG_FMT_EXTERNAL=ON \
            -DSPDLOG_BUILD_EXAMPLE=OFF; ninja -C b $NINJA_J",
    },
    // Its release build links with LTO.
    Package {
        name: "ninja-build",
        script: "cmake -B b -DCMAKE_BUILD_TYPE=Release -DBUILD_TESTING=OFF; make -C b $J",
    },
    Package {
        name: "rust-hexyl",
        script: "rm Cargo.lock; cargo build --release --offline ${J%% -l*} \
            --config 'source.crates-io.replace-with=\"debian\"' \
            --config 'source.debian.directory=\"/usr/share/cargo/registry\"'",
    },
    Package {
        name: "yaml-cpp",
        script: "cmake -B b -DCMAKE_BUILD_TYPE=Release -DYAML_CPP_BUILD_TESTS=OFF -DYAML_CPP_BUILD_TOOLS=OFF; make -C b $J",
    },
    Package {
        name: "cjson",
        script: "cmake -B b -DCMAKE_BUILD_TYPE=Release; make -C b $J; ctest --test-dir b",
    },
];

pub fn package(name: &str) -> &'static Package {
    PACKAGES.iter().find(|package| package.name == name).unwrap()
}
