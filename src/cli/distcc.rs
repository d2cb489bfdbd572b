//! Compiler wrappers for distccd's `DISTCC_CMDLIST`, so that each remote compile takes a grant.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::host::{self, AtPath};

pub const COMMAND_LIST: &str = "commands";
/// A client bans a server that stalls for 300 s, and the compile itself must fit in that too.
const WAIT_SECONDS: u32 = 60;

pub struct WrapperFile {
    pub path: PathBuf,
    pub contents: String,
    pub mode: u32,
}

/// The wrappers, and the list of them. distccd picks one by the name that its client used.
pub fn wrapper_files(
    program: &Path,
    directory: &Path,
    compilers: &[PathBuf],
) -> Result<Vec<WrapperFile>> {
    let mut files: Vec<WrapperFile> = Vec::new();
    let mut names: BTreeSet<&str> = BTreeSet::from([COMMAND_LIST]);
    for compiler in compilers {
        ensure!(
            compiler.is_absolute(),
            "{} is not a full path; name each compiler by one",
            compiler.display()
        );
        let name = compiler
            .file_name()
            .and_then(|name| name.to_str())
            .with_context(|| format!("{} has no usable name", compiler.display()))?;
        ensure!(names.insert(name), "two compilers are called {name}; list one of them");
        let [program, job, compiler] = [
            &program.display().to_string(),
            &format!("distcc-{name}"),
            &compiler.display().to_string(),
        ]
        .map(|word| quote(word));
        let contents = format!(
            "#!/bin/sh\nexec {program} run --quiet --name {job} --need cpu:1 --timeout {WAIT_SECONDS} -- {compiler} \"$@\"\n"
        );
        files.push(WrapperFile { path: directory.join(name), contents, mode: 0o755 });
    }
    let contents = files.iter().map(|file| format!("{}\n", file.path.display())).collect();
    files.push(WrapperFile { path: directory.join(COMMAND_LIST), contents, mode: 0o644 });
    Ok(files)
}

pub fn write_wrappers(directory: &Path, compilers: &[PathBuf]) -> Result<()> {
    let directory = std::path::absolute(directory)?;
    let files = wrapper_files(&std::env::current_exe()?, &directory, compilers)?;
    fs::create_dir_all(&directory).at(&directory)?;
    files.iter().try_for_each(|file| {
        host::replace_file(&file.path, file.contents.as_bytes(), file.mode).at(&file.path)
    })?;
    print_line!("DISTCC_CMDLIST={}", directory.join(COMMAND_LIST).display());
    Ok(())
}

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
