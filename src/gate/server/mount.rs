//! Mounting the gate. The mount is made detached, and replaces the last one only once it works.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::mpsc::channel;
use std::time::Duration;

use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, UnmountFlags, fsconfig_create, fsconfig_set_flag,
    fsconfig_set_string, fsmount, fsopen, unmount,
};

use crate::gate::FILE_SYSTEM_TYPE;
use crate::host::{self, AtPath, Process};

const FUSE_SUPER_MAGIC: rustix::fs::FsWord = 0x6573_5546;
const TIMEOUT: Duration = Duration::from_secs(2);

pub(super) fn open_device() -> io::Result<File> {
    let fuse = Path::new("/dev/fuse");
    File::options().read(true).write(true).open(fuse).at(fuse)
}

/// Makes a detached mount. It has no `nodev`, so that its device nodes work.
pub(super) fn create(device: &File) -> io::Result<OwnedFd> {
    let context = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    let settings: [(&str, &str); 6] = [
        ("source", "buildgovernor"),
        ("subtype", FILE_SYSTEM_TYPE.trim_start_matches("fuse.")),
        ("fd", &device.as_raw_fd().to_string()),
        ("rootmode", "40000"),
        ("user_id", "0"),
        ("group_id", "0"),
    ];
    settings.into_iter().try_for_each(|(key, value)| fsconfig_set_string(&context, key, value))?;
    fsconfig_set_flag(&context, "allow_other")?;
    fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSUID | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

pub(super) fn attach(tree: &OwnedFd, mount_point: &Path) -> io::Result<()> {
    host::unless(ErrorKind::AlreadyExists, fs::create_dir(mount_point))?;
    let own = Process::open(std::process::id())?;
    // The kernel lists a mount by its real path, and a dead one cannot be asked for that.
    let parent = mount_point.parent().unwrap_or(mount_point).canonicalize()?;
    let real = parent.join(mount_point.file_name().unwrap_or_default());
    host::replace_mounts(tree, &real, host::stacked_mounts(&own, FILE_SYSTEM_TYPE, &real))
}

pub fn detach(mount_point: &Path) {
    while unmount(mount_point, UnmountFlags::DETACH).is_ok() {}
}

/// Whether a gate, or the stand-in of one that has died, answers there.
pub fn is_served(mount_point: &Path) -> bool {
    let ((answer, answered), path) = (channel::<bool>(), mount_point.to_owned());
    let ask =
        move || answer.send(rustix::fs::statfs(path).is_ok_and(|it| it.f_type == FUSE_SUPER_MAGIC));
    // A server that hangs would block the calling thread for ever.
    std::thread::Builder::new().spawn(ask).is_ok() && answered.recv_timeout(TIMEOUT) == Ok(true)
}
