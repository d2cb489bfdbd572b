//! The attributes of a derivation that concern us, whether they came as variables or as JSON.

use std::collections::BTreeSet;

use governor::history::package_of;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

/// nixpkgs has given `makeWrapper` each of these names.
const WRAPPER_HOOKS: [&str; 3] = ["make-shell-wrapper-hook", "make-binary-wrapper-hook", "hook"];
const MOST_WORDS: usize = 1000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Attributes {
    required_system_features: Option<Vec<String>>,
    prefer_local_build: Value,
    system: Value,
    build_inputs: Value,
    native_build_inputs: Value,
    cmake_build_type: Value,
    meson_build_type: Value,
    /// With this, nixpkgs runs none of its phases.
    build_command: Option<IgnoredAny>,
    paths: Option<IgnoredAny>,
}

impl Attributes {
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let value = |name: &str| Value::from(variable(name));
        let presence = |name: &str| {
            variable(name).or_else(|| variable(&format!("{name}Path"))).map(|_| IgnoredAny)
        };
        Self {
            required_system_features: variable("requiredSystemFeatures").map(|list| vec![list]),
            prefer_local_build: Value::from(value("preferLocalBuild") == "1"),
            system: value("system"),
            build_inputs: value("buildInputs"),
            native_build_inputs: value("nativeBuildInputs"),
            cmake_build_type: value("cmakeBuildType"),
            meson_build_type: value("mesonBuildType"),
            build_command: presence("buildCommand"),
            paths: presence("paths"),
        }
    }

    pub fn features(&self) -> Vec<String> {
        self.required_system_features.clone().unwrap_or_default()
    }

    pub fn prefers_local_build(&self) -> bool {
        self.prefer_local_build == true
    }

    /// As nixpkgs makes one, with `makeWrapper` or `symlinkJoin`.
    pub fn is_wrapper(&self) -> bool {
        let wraps = self.inputs().iter().any(|input| WRAPPER_HOOKS.contains(&input.as_str()));
        let links = self.paths.is_some() && self.prefers_local_build();
        self.build_command.is_some() && (wraps || links)
    }

    /// A hash of the settings and inputs that tell the variants of a package apart. Guix does not
    /// say which system it builds for, but each system has a `builder` of its own.
    pub fn variant(&self, builder: &str) -> u32 {
        let settings = [&self.system, &self.cmake_build_type, &self.meson_build_type];
        let inputs = self.inputs();
        let settings = settings.into_iter().flat_map(words).chain([builder]);
        let bytes = settings.chain(inputs.iter().map(String::as_str)).flat_map(str::bytes);
        // FNV-1a. It is stored, so it must not change with the compiler.
        bytes
            .fold(0x811c_9dc5, |hash: u32, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
    }

    fn inputs(&self) -> BTreeSet<String> {
        let paths = [&self.build_inputs, &self.native_build_inputs].into_iter().flat_map(words);
        paths.filter_map(|path| Some(package_of(path.split_once('-')?.1))).collect()
    }
}

fn words(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => text.split_whitespace().take(MOST_WORDS).collect(),
        Value::Array(items) => items.iter().flat_map(words).take(MOST_WORDS).collect(),
        _ => Vec::new(),
    }
}
