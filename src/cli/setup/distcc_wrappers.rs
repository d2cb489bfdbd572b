//! Compiler wrappers for distccd, so that each remote compile takes a grant.
//!
//! distccd runs the first line of its list whose last few words are those of the client's command,
//! and refuses a command that has none. By default it compares one word, and so would take
//! /opt/cross/bin/gcc for gcc. We have it compare a whole path, and list two kinds of line:
//!
//! - `gcc` matches only that, and distccd finds the wrapper on its own path;
//! - `DIR/paths//usr/bin/gcc` is a wrapper whose last words spell `/usr/bin/gcc`, root and all.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::cli::complain;
use crate::host::{self, AtPath};

pub const LIST_VARIABLE: &str = "DISTCC_CMDLIST";
pub const PATH_VARIABLE: &str = "DISTCCD_PATH";
const WORDS_VARIABLE: &str = "DISTCC_CMDLIST_NUMWORDS";
/// A client bans a server that stalls for 300 s, and the compile itself must fit in that too.
const WAIT_SECONDS: u32 = 60;

/// What clients may ask for, and where its wrappers go.
pub struct Commands {
    pub program: String,
    pub directory: String,
    /// Where the compilers find their assemblers.
    pub search_path: String,
    /// Bare names, and what each runs.
    pub names: BTreeMap<String, String>,
    /// Full paths, which all have the same number of words.
    pub paths: Vec<String>,
    /// Full paths with fewer words. No wrapper's path can match one, so they take no grant.
    pub unwrapped: Vec<String>,
}

impl Commands {
    /// Gives `put` the path, contents and mode of each wrapper, and of the list of them.
    pub fn write(&self, mut put: impl FnMut(&Path, &[u8], u32) -> Result<()>) -> Result<()> {
        let by_path =
            self.paths.iter().map(|path| (format!("{}/paths/{path}", self.directory), path));
        let by_name = self.names.iter().map(|(name, it)| (format!("{}/{name}", self.bin()), it));
        for (path, compiler) in by_path.clone().chain(by_name) {
            let script = self.wrapper(base_name(&path), compiler);
            put(&PathBuf::from_iter(Path::new(&path)), script.as_bytes(), 0o755)?;
        }
        let others = self.names.keys().chain(&self.unwrapped).cloned();
        let lines = by_path.map(|(path, _)| path).chain(others).map(|line| line + "\n");
        put(Path::new(&self.list()), String::from_iter(lines).as_bytes(), 0o644)
    }

    /// What distccd must be started with.
    pub fn environment(&self) -> [(&'static str, String); 3] {
        [
            (LIST_VARIABLE, self.list()),
            (WORDS_VARIABLE, self.paths.first().map_or(2, |path| words(path)).to_string()),
            (PATH_VARIABLE, format!("{}:{}", self.bin(), self.search_path)),
        ]
    }

    fn list(&self) -> String {
        format!("{}/commands", self.directory)
    }

    fn bin(&self) -> String {
        format!("{}/bin", self.directory)
    }

    /// The wrapper removes its own directory from `PATH`. Otherwise a compiler that calls another
    /// would wait for a second grant.
    fn wrapper(&self, name: &str, compiler: &str) -> String {
        let job = format!("distcc-{name}");
        let [bin, program, job, compiler] = [&self.bin(), &self.program, &job, compiler].map(quote);
        format!(
            "#!/bin/sh\nPATH=${{PATH#{bin}:}}\n\
             exec {program} run --quiet --name {job} --need cpu:1 --timeout {WAIT_SECONDS} -- {compiler} \"$@\"\n"
        )
    }
}

pub fn write(directory: &Path, compilers: &[PathBuf]) -> Result<()> {
    let directory = plain_path(&std::path::absolute(directory)?)?;
    ensure!(!directory.contains(':'), "{directory} has a colon, so it cannot be on a PATH");
    let compilers: Vec<String> =
        compilers.iter().map(|compiler| compiler_path(compiler)).collect::<Result<_>>()?;
    let first = compilers.first().context("name a compiler")?;
    let (paths, others): (Vec<String>, _) =
        compilers.iter().cloned().partition(|path| words(path) == words(first));
    for path in others {
        complain(format_args!(
            "clients that ask for {path} in full will be refused, since it is not as deep as {first}"
        ));
    }
    let commands = Commands {
        program: plain_path(&std::env::current_exe()?)?,
        directory,
        search_path: std::env::var("PATH").context("the compilers need a PATH")?,
        // The first of a name wins.
        names: compilers.iter().rev().map(|path| (base_name(path).into(), path.clone())).collect(),
        paths,
        unwrapped: Vec::new(),
    };
    commands.write(|path, contents, mode| {
        fs::create_dir_all(path.parent().unwrap_or(path)).at(path)?;
        Ok(host::replace_file(path, contents, mode).at(path)?)
    })?;
    commands.environment().iter().for_each(|(name, value)| print_line!("{name}={value}"));
    Ok(())
}

fn compiler_path(compiler: &Path) -> Result<String> {
    let is_full = compiler.is_absolute() && compiler.file_name().is_some();
    ensure!(
        is_full && compiler.components().all(|word| word != Component::ParentDir),
        "{} is not a full path; name each compiler by one, with no `..`",
        compiler.display()
    );
    plain_path(compiler)
}

/// As one line of the list, with single slashes.
pub fn plain_path(path: &Path) -> Result<String> {
    let path: PathBuf = path.components().collect();
    let text = path.to_str().filter(|text| !text.contains('\n'));
    Ok(text.with_context(|| format!("distccd cannot use the name {path:?}"))?.to_owned())
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The empty word before the first slash counts.
fn words(path: &str) -> usize {
    path.split('/').count()
}

pub fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
