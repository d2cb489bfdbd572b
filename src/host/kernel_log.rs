//! The names of the out-of-memory killer's victims, which only the kernel's log has.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use governor::text::label;

const REMEMBERED_KILLS: usize = 64;

#[derive(Debug)]
pub struct KernelLog {
    /// Absent without the privilege to read it.
    device: Option<File>,
    kills: VecDeque<(PathBuf, String)>,
}

impl KernelLog {
    pub fn open() -> Self {
        let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/dev/kmsg");
        let device = opened.ok().filter(|mut file| file.seek(SeekFrom::End(0)).is_ok());
        Self { device, kills: VecDeque::new() }
    }

    /// The first program killed in `cgroup`. The kernel limits its reports, so some go unnamed.
    pub fn victim_in(&mut self, cgroup: &Path) -> Option<&str> {
        let mut record = [0u8; 8192];
        loop {
            match self.device.as_ref()?.read(&mut record) {
                Ok(length @ 1..) => {
                    self.kills.extend(parse_kill(&String::from_utf8_lossy(&record[..length])))
                }
                // Records were overwritten before we came; the next read has the oldest one left.
                Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
                _ => break,
            }
        }
        self.kills.drain(..self.kills.len().saturating_sub(REMEMBERED_KILLS));
        self.kills.iter().find(|(path, _)| path.starts_with(cgroup)).map(|(_, name)| name.as_str())
    }
}

fn parse_kill(record: &str) -> Option<(PathBuf, String)> {
    let (_, fields) = record.split_once(";oom-kill:")?;
    let (cgroup, rest) = fields.split_once(",task_memcg=")?.1.split_once(",task=")?;
    Some((cgroup.into(), label(rest.rsplit_once(",pid=")?.0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_names_its_cgroup_and_program() {
        let record = "6,801,9912,-;oom-kill:constraint=CONSTRAINT_MEMCG,nodemask=(null),cpuset=7,\
            mems_allowed=0,oom_memcg=/b/7,task_memcg=/b/7,task=cc1plus,pid=412,uid=999\n";
        assert_eq!(parse_kill(record), Some(("/b/7".into(), "cc1plus".to_owned())));
        assert_eq!(parse_kill("6,802,9913,-;eth0: link up\n"), None);
    }

    #[test]
    fn fuzz_kills() {
        governor::fuzz::text(
            &["6;oom-kill:a,task_memcg=/b/7,task=cc1plus,pid=412,uid=999\n"],
            |record| {
                parse_kill(record).inspect(|(_, name)| governor::fuzz::assert_plain(name)).is_some()
            },
        );
    }
}
