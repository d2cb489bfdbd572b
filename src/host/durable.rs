//! Changes to files that are on the disk when the call returns. So a power cut keeps their order,
//! and leaves each of them done or not done.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown};
use std::path::Path;

/// `owner` is a user and a group. With none, the file is the caller's.
pub fn replace_file(
    path: &Path,
    contents: &[u8],
    mode: u32,
    owner: Option<(u32, u32)>,
) -> io::Result<()> {
    // No person's file has this name, and programs that read the whole directory pass over it.
    let mut name = OsString::from(".");
    name.extend([path.file_name().unwrap_or_default(), ".buildgovernor-draft".as_ref()]);
    let draft = path.with_file_name(name);
    let _ = fs::remove_file(&draft);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
    let mut finish = || {
        file.write_all(contents)?;
        owner.map(|(user, group)| fchown(&file, Some(user), Some(group))).transpose()?;
        file.set_permissions(fs::Permissions::from_mode(mode))?;
        file.sync_all()?;
        rename(&draft, path)
    };
    finish().inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Within one directory.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    sync_parent(to)
}

pub fn remove_file(path: &Path) -> io::Result<()> {
    fs::remove_file(path)?;
    sync_parent(path)
}

/// With its parents. One that is there already keeps its mode.
pub fn make_directory(path: &Path, mode: u32) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    path.parent().map(|parent| make_directory(parent, mode)).transpose()?;
    super::make_directory(path, mode)?;
    File::open(path)?.sync_all()?;
    sync_parent(path)
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}
