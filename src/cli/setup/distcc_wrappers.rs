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

pub struct WrapperFile {
    pub path: PathBuf,
    pub contents: String,
    pub mode: u32,
}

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
    /// The wrappers, and the list of them.
    pub fn files(&self) -> Vec<WrapperFile> {
        let wrapper_of = |path: &String| format!("{}/paths/{path}", self.directory);
        let by_path = self.paths.iter().map(|path| self.wrapper(wrapper_of(path), path));
        let by_name = self
            .names
            .iter()
            .map(|(name, compiler)| self.wrapper(format!("{}/{name}", self.bin()), compiler));
        let others = self.names.keys().chain(&self.unwrapped).cloned();
        let lines = self.paths.iter().map(wrapper_of).chain(others);
        let contents = lines.map(|line| line + "\n").collect();
        let list = WrapperFile { path: self.list().into(), contents, mode: 0o644 };
        by_path.chain(by_name).chain([list]).collect()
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

    /// It takes itself off the path, or a compiler that calls another would wait for a second grant.
    fn wrapper(&self, path: String, compiler: &str) -> WrapperFile {
        let job = format!("distcc-{}", base_name(&path));
        let [bin, program, job, compiler] = [&self.bin(), &self.program, &job, compiler].map(quote);
        let contents = format!(
            "#!/bin/sh\nPATH=${{PATH#{bin}:}}\n\
             exec {program} run --quiet --name {job} --need cpu:1 --timeout {WAIT_SECONDS} -- {compiler} \"$@\"\n"
        );
        WrapperFile { path: Path::new(&path).components().collect(), contents, mode: 0o755 }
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
    for file in commands.files() {
        (file.path.parent().map_or(Ok(()), fs::create_dir_all))
            .and_then(|()| host::replace_file(&file.path, file.contents.as_bytes(), file.mode))
            .at(&file.path)?;
    }
    commands.environment().iter().for_each(|(name, value)| print_line!("{name}={value}"));
    Ok(())
}

fn compiler_path(compiler: &Path) -> Result<String> {
    ensure!(
        compiler.is_absolute()
            && compiler.file_name().is_some()
            && compiler.components().all(|word| word != Component::ParentDir),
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
