//! Measuring what a sandbox has in its build directory and its outputs.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use governor::Workplace;
use governor::scheduler::Space;
use rustix::fs::{Dir, Mode, OFlags, ResolveFlags, Statx, openat2};

use super::inside::{find, is_mount, kind, look};
use crate::host::{self, Process};

/// Each level costs a descriptor.
const DEEPEST: usize = 256;
const BLOCK_BYTES: u64 = 512;

/// The directories stay open, so they can be measured once more after the sandbox has ended.
#[derive(Debug)]
pub struct Written {
    build_directory: Option<OwnedFd>,
    /// The root and each store, which is a mount of its own in some daemons' sandboxes.
    outputs: Vec<OwnedFd>,
}

/// For a builder that has not run. Nothing, if we cannot see how full its file systems are.
pub fn workplace_of(sandbox: &Process) -> Option<(Workplace, [Space; 2])> {
    let disk = |entry: &str| {
        let mount_point = host::mount_point_of(&sandbox.proc_path(entry), sandbox)?;
        let space = host::disk_space(mount_point.as_ref()).ok().filter(|space| space.size > 0)?;
        Some((mount_point, space))
    };
    let ((of_build, build_space), (of_outputs, output_space)) = (disk("cwd")?, disk("root")?);
    let build_directory = sandbox.proc_path("cwd").read_link().ok()?;
    Some((
        Workplace { build_directory, disks: [of_build, of_outputs] },
        [build_space, output_space],
    ))
}

impl Written {
    pub fn pin(sandbox: &Process, workplace: &Workplace) -> io::Result<Self> {
        let root = sandbox.root()?;
        // Any other directory is measured as a part of the root.
        let mount = |path: &Path| {
            let directory = find(&root, path, OFlags::PATH | OFlags::DIRECTORY).ok()?;
            (path != Path::new("/") && is_mount(&look(&directory, "").ok()?)).then_some(directory)
        };
        let build_directory = mount(&workplace.build_directory);
        let mut outputs =
            Vec::from_iter(crate::host::STORES.iter().filter_map(|store| mount(store.as_ref())));
        outputs.push(root);
        Ok(Self { build_directory, outputs })
    }

    /// In the order of `Workplace::disks`. Of each directory it looks at no more than `most_files`.
    pub fn measure(&self, most_files: usize) -> [u64; 2] {
        let sum = |tops: &[OwnedFd]| tops.iter().map(|top| bytes_under(top, most_files)).sum();
        [sum(self.build_directory.as_slice()), sum(&self.outputs)]
    }
}

/// It follows no link and enters no mount. What goes away meanwhile is passed over.
fn bytes_under(top: &OwnedFd, most_files: usize) -> u64 {
    let (flags, within) = (
        OFlags::DIRECTORY | OFlags::NOATIME | OFlags::CLOEXEC,
        ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV,
    );
    let mut open =
        Vec::from_iter(openat2(top, ".", flags, Mode::empty(), within).and_then(Dir::new));
    let (mut bytes, mut files): (u64, usize) = (0, 0);
    loop {
        let depth = open.len();
        let Some(directory) = open.last_mut().filter(|_| files < most_files) else { return bytes };
        let (Some(Ok(entry)), Ok(here)) = (directory.read(), directory.fd()) else {
            open.pop();
            continue;
        };
        let name = entry.file_name();
        let found = (name != c"." && name != c"..").then(|| look(here, name).ok()).flatten();
        let Some(file) = found.filter(|file| !is_mount(file)) else { continue };
        (bytes, files) = (bytes.saturating_add(share_of(&file)), files + 1);
        if kind(&file).is_dir() && depth < DEEPEST {
            let below = openat2(here, name, flags, Mode::empty(), within).and_then(Dir::new);
            open.extend(below);
        }
    }
}

/// A file with several hard links is divided among them. One with the time 1 is an input that is
/// linked from the store, and does not count.
fn share_of(file: &Statx) -> u64 {
    let bytes = file.stx_blocks.saturating_mul(BLOCK_BYTES);
    match file.stx_nlink {
        _ if kind(file).is_dir() => bytes,
        2.. if file.stx_mtime.tv_sec == 1 => 0,
        names => bytes / u64::from(names.max(1)),
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::time::{Duration, UNIX_EPOCH};

    use governor::feature::MIB;

    use super::*;

    #[test]
    fn nothing_counts_twice_and_nothing_outside_counts() {
        let (top, outside) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let (at, mut random) = (|name: &str| top.path().join(name), fastrand::Rng::with_seed(1));
        let mut write = |path: &Path| {
            fs::write(path, Vec::from_iter((0..4 * MIB).map(|_| random.u8(..)))).unwrap();
            File::open(path).unwrap().sync_all().unwrap();
        };
        fs::create_dir_all(at("a/b")).unwrap();
        write(&at("a/b/file"));
        fs::hard_link(at("a/b/file"), at("again")).unwrap();
        File::create(at("sparse")).unwrap().set_len(1 << 30).unwrap();
        let input = outside.path().join("input");
        write(&input);
        File::open(&input).unwrap().set_modified(UNIX_EPOCH + Duration::from_secs(1)).unwrap();
        fs::hard_link(&input, at("input")).unwrap();
        write(&outside.path().join("other"));
        std::os::unix::fs::symlink(outside.path(), at("link")).unwrap();
        let top = OwnedFd::from(File::open(top.path()).unwrap());
        assert_eq!(bytes_under(&top, usize::MAX) / MIB, 4);
        assert_eq!(bytes_under(&top, 0), 0);
    }
}
