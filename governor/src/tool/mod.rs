//! Compilers, linkers and like tools: which programs they are, and what one call of them does.

mod ancestry;
mod call;

pub use ancestry::{BUILD_SYSTEMS, has_deadline};
pub use call::Call;

/// These are the processes that do the work, and seldom the ones that make starts.
pub const USUAL_TOOLS: [&str; 28] = [
    "cc1",
    "cc1plus",
    "cc1obj",
    "cc1objplus",
    "lto1",
    "f951",
    "gnat1",
    "d21",
    "go1",
    "as",
    "ld",
    "ld.bfd",
    "ld.gold",
    "ld.lld",
    "lld",
    "mold",
    "clang",
    "flang",
    "llc",
    "opt",
    "rustc",
    "go-compile",
    "go-link",
    "ghc",
    "cicc",
    "ptxas",
    "swift-frontend",
    "ldc2",
];

/// The plain name of the program at `path`, without what packaging has added to it.
pub fn program_name(path: &str) -> String {
    let (directory, file) = path.rsplit_once('/').unwrap_or(("", path));
    // nixpkgs and Guix move a program aside when they wrap it.
    let name = file.trim_start_matches('.').trim_end_matches("-wrapped").trim_end_matches("-real");
    let is_version = |text: &str| text.chars().all(|c| c.is_ascii_digit() || c == '.');
    let name = name.rsplit_once('-').filter(|(_, last)| is_version(last)).map_or(name, |it| it.0);
    // A target, such as x86_64-linux-gnu or arm-none-eabi.
    let has_target = name.matches('-').count() >= 3 || name.contains("-elf-");
    let name = name.rsplit_once('-').filter(|_| has_target).map_or(name, |it| it.1);
    let prefix = if directory.contains("/pkg/tool/") { "go-" } else { "" };
    crate::text::label(&format!("{prefix}{name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tools_are_known_under_the_names_that_distributions_give_them() {
        for (path, name) in [
            ("/usr/lib/gcc/x86_64-linux-gnu/12/cc1plus", "cc1plus"),
            ("/usr/bin/x86_64-linux-gnu-ld.bfd", "ld.bfd"),
            ("/nix/store/a-binutils-2.44/bin/aarch64-unknown-linux-gnu-ld.gold", "ld.gold"),
            ("/nix/store/a-clang-19.1.7/bin/clang-19", "clang"),
            ("/nix/store/a-ghc-9.8.4/lib/ghc-9.8.4/bin/ghc-9.8.4", "ghc"),
            ("/nix/store/a-swift-5.8/bin/.swift-frontend-wrapped", "swift-frontend"),
            ("/gnu/store/a-rust-1.85.1/bin/.rustc-real", "rustc"),
            ("/gnu/store/a-go-1.24/lib/go/pkg/tool/linux_amd64/link", "go-link"),
        ] {
            assert_eq!(program_name(path), name);
            assert!(USUAL_TOOLS.contains(&name), "{name}");
        }
        for other in ["/usr/bin/link", "/usr/bin/clang-format-14", "/usr/bin/x86_64-linux-gnu-ar"] {
            assert!(!USUAL_TOOLS.contains(&program_name(other).as_str()), "{other}");
        }
    }
}
