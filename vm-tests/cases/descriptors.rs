//! A client sends a descriptor that blocks whoever closes it, and the agent goes on.

use std::fs::File;
use std::io::{IoSlice, Write};
use std::mem::MaybeUninit;
use std::net::{TcpListener, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, mpsc};
use std::time::{Duration, SystemTime};

use fuser::{FileAttr, FileHandle, FileType, INodeNo, LockOwner, ReplyAttr, ReplyEmpty, Request};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use zbus::zvariant::Fd;

use test_kit::Via::Run;
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::bus::{Bus, Transport};
use test_kit::{SHARED_DIRECTORY, cases, sh};

cases![file_that_never_closes, socket_that_lingers];

/// One file. A close by any process but this one, or the bus, is not answered until it is unmounted.
struct Tarpit {
    unanswered: Mutex<mpsc::Sender<ReplyEmpty>>,
    victim: String,
}

impl fuser::Filesystem for Tarpit {
    fn getattr(&self, _: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let time = SystemTime::UNIX_EPOCH;
        let (atime, mtime, ctime, crtime) = (time, time, time, time);
        let (kind, perm, nlink) = (FileType::RegularFile, 0o666, 1);
        let (size, blocks, uid, gid, rdev, blksize, flags) = (0, 0, 0, 0, 0, 512, 0);
        #[rustfmt::skip]
        let attributes = FileAttr {
            ino, size, blocks, atime, mtime, ctime, crtime, kind, perm, nlink, uid, gid, rdev, blksize, flags,
        };
        reply.attr(&Duration::MAX, &attributes);
    }

    fn flush(&self, request: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        match std::path::Path::new(&format!("{}/{}", self.victim, request.pid())).exists() {
            true => drop(self.unanswered.lock().unwrap().send(reply)),
            false => reply.ok(),
        }
    }
}

fn assert_agent_serves(pid: i32) {
    sh("timeout 20 buildgovernor status");
    Run.running("served", "mem:64M").finish();
    assert_eq!(agent::pid(), pid);
}

fn file_that_never_closes() {
    agent::offer(USUAL_OFFER);
    let (pid, path) = (agent::pid(), format!("{SHARED_DIRECTORY}/tarpit"));
    let (unanswered, closes) = mpsc::channel();
    let tarpit = Tarpit { unanswered: unanswered.into(), victim: format!("/proc/{pid}/task") };
    File::create(&path).unwrap();
    let mut options = fuser::Config::default();
    options.acl = fuser::SessionACL::All;
    let mount = fuser::spawn_mount(tarpit, &path, &options).unwrap();
    let file = File::open(&path).unwrap();
    let send_as = |user, transport| {
        let option = ("pidfd", Fd::from(&file).into());
        let refusal = Bus::connect_as(user, transport).acquire(&["mem:64M"], &[option]);
        refusal.unwrap_err().to_string()
    };
    assert!(send_as("stranger", Transport::System).contains("Rejected send message"));
    assert!(send_as("stranger", Transport::Socket).contains("may acquire"));
    assert!(send_as("member", Transport::System).contains("not the pidfd"));
    assert!(send_as("member", Transport::Socket).contains("not the pidfd"));
    let blocked = closes.recv_timeout(Duration::from_secs(60)).expect("the file does block");
    assert_agent_serves(pid);
    drop((blocked, closes, file, mount));
}

/// It has data that its peer never reads, so its last close waits for an hour.
fn lingering_socket(listener: &TcpListener) -> OwnedFd {
    let mut stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    stream.set_nonblocking(true).unwrap();
    while stream.write(&[0; 1 << 16]).is_ok() {}
    rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::from_secs(3600))).unwrap();
    stream.into()
}

fn socket_that_lingers() {
    agent::offer(USUAL_OFFER);
    let (pid, listener) = (agent::pid(), TcpListener::bind("127.0.0.1:0").unwrap());
    // The agent is held still, so that its copy is the last. It reads the first and the third
    // descriptor, and closes the second's connection before it gets there.
    sh(&format!("kill -STOP {pid}"));
    let sends = [("socket", ""), ("socket", &"nonsense\r\n".repeat(999)), ("control/socket", "")];
    let connections = sends.map(|(socket, before)| {
        let mut connection = UnixStream::connect(format!("/run/buildgovernor/{socket}")).unwrap();
        connection.write_all(before.as_bytes()).unwrap();
        let lingering = lingering_socket(&listener);
        let (files, mut space) = ([lingering.as_fd()], [MaybeUninit::uninit(); 64]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&files)));
        let byte = [IoSlice::new(b"\0")];
        rustix::net::sendmsg(&connection, &byte, &mut control, SendFlags::empty()).unwrap();
        connection
    });
    sh(&format!("kill -CONT {pid}"));
    assert_agent_serves(pid);
    drop(connections);
}
