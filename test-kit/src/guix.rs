//! The two kinds of stock guix-daemon, and builds that need no substitutes.

use std::fs;
use std::os::unix::net::UnixStream;
use std::path::Path;

use super::CHECKOUT;
use super::{Outcome, Process, agent, as_user, attempt, sh, wait_until};

/// As many as Guix's manual and its installer make.
pub const STOCK_BUILD_USERS: usize = 10;

const ROOT_DROP_IN: &str = "/etc/systemd/system/guix-daemon.service.d/10-root.conf";
pub const RENDERED: &str = "/tmp/rendered";
/// Without these, Guile spends a third of a short program's time on collecting garbage.
pub const QUICK_GUILE: &str = "GC_INITIAL_HEAP_SIZE=64M GC_MARKERS=1";
pub const STARTED: &str = "the builder has started";

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    /// Runs as root, and builds as the members of `guixbuild`.
    Root,
    Rootless,
}

/// An empty store for one kind of daemon. Dropping it puts the guest's own kind back, stopped.
pub struct Store;

impl Store {
    pub fn new(kind: Kind) -> Store {
        // `setup` has connected the guest's own kind.
        if let Kind::Root = kind {
            agent::uninstall();
        }
        let owner = match kind {
            Kind::Root => "root",
            Kind::Rootless => "guix-daemon",
        };
        sh(&empty_store_for(owner));
        if let Kind::Root = kind {
            add_build_users();
            fs::create_dir_all(Path::new(ROOT_DROP_IN).parent().unwrap()).unwrap();
            let command = "/usr/bin/guix-daemon --build-users-group=guixbuild";
            fs::write(ROOT_DROP_IN, format!("[Service]\nUser=\nExecStart=\nExecStart={command}\n"))
                .unwrap();
            sh("systemctl daemon-reload");
        }
        Store
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        let reload = format!("if rm {ROOT_DROP_IN} 2>/dev/null; then systemctl daemon-reload; fi");
        // `setup --undo` would take a second for each.
        attempt("sed -i /^guixbuild/d /etc/passwd /etc/shadow /etc/group /etc/gshadow");
        attempt(&format!("{}\n{reload}", empty_store_for("guix-daemon")));
    }
}

/// A daemon of this kind under systemd, and an agent that `setup` has connected to it.
pub fn connect(kind: Kind, features: &str, rest: &str) -> Store {
    let store = Store::new(kind);
    sh("systemctl start guix-daemon.service");
    agent::configure(features, rest);
    wait_for_daemon();
    store
}

pub fn wait_for_daemon() {
    wait_until("guix-daemon listens", || {
        UnixStream::connect("/var/guix/daemon-socket/socket").is_ok()
    });
}

fn empty_store_for(owner: &str) -> String {
    format!(
        "systemctl stop guix-daemon.service gnu-store.mount
        systemctl reset-failed
        rm -rf /gnu/store /var/guix /var/log/guix /tmp/guix-build-*
        install -d -o {owner} -g {owner} /gnu /gnu/store /var/guix /var/log/guix"
    )
}

/// Writes the files directly, since `useradd` takes a second for each under emulation.
fn add_build_users() {
    sh(&format!(
        "sed -i /^guixbuild/d /etc/passwd /etc/shadow /etc/group /etc/gshadow
        for n in $(seq -w {STOCK_BUILD_USERS}); do
            echo guixbuilder$n:*:400$n:40000::/var/empty:/usr/sbin/nologin >>/etc/passwd
            members=${{members:+$members,}}guixbuilder$n
        done
        echo guixbuild:x:40000:$members >>/etc/group"
    ));
}

/// Puts what `guest/render-guix` has made in `RENDERED`.
pub fn unpack_rendered() {
    sh(&format!(
        "cat /share/rendered.log; [ -d {RENDERED} ] || tar -xf /share/rendered.tar -C /tmp"
    ));
}

/// Where a derivation says what it needs.
#[derive(Clone, Copy)]
pub enum Declared<'a> {
    Features(&'a str),
    Property(&'a str),
    Nothing,
}

/// One client, building a derivation of each name. `script` has no single quotes.
pub fn client(names: &[&str], declared: Declared, script: &str) -> Process {
    Process::spawn(names[0], &command_for(names, declared, script))
}

pub fn command_for(names: &[&str], declared: Declared, script: &str) -> String {
    let (features, property) = match declared {
        Declared::Features(needs) => (needs, ""),
        Declared::Property(needs) => ("", needs),
        Declared::Nothing => ("", ""),
    };
    let guile =
        format!("env {QUICK_GUILE} guile --no-auto-compile {CHECKOUT}/vm-tests/guix/build.scm");
    format!("{guile} '{features}' '{property}' '{script}' {}", names.join(" "))
}

/// A build that lasts until it is finished. A Guix sandbox cannot be given the kit's shell.
pub struct GuixBuild {
    name: String,
    pub client: Process,
}

impl GuixBuild {
    pub fn submit(name: &str, declared: Declared) -> GuixBuild {
        GuixBuild { name: name.to_owned(), client: client(&[name], declared, &Self::script()) }
    }

    /// Within a case, all users who give this name ask for the same derivation. The daemon starts its
    /// offload hook, as it does for `guix build`.
    pub fn submit_as(user: &str, name: &str) -> GuixBuild {
        let build = command_for(&[name], Declared::Nothing, &Self::script());
        let command = as_user(user, &format!("OFFLOAD=1 UNIQUE={} {build}", std::process::id()));
        GuixBuild { name: name.to_owned(), client: Process::spawn(name, &command) }
    }

    fn script() -> String {
        format!("echo {STARTED}; until [ -e go ]; do busybox sleep 0.3; done")
    }

    #[track_caller]
    pub fn running(name: &str, declared: Declared) -> GuixBuild {
        let mut build = GuixBuild::submit(name, declared);
        build.client.wait_for_log(STARTED);
        build
    }

    #[track_caller]
    pub fn waiting(name: &str, declared: Declared) -> GuixBuild {
        let mut build = GuixBuild::submit(name, declared);
        build.client.wait_for_log("buildgovernor: waiting for");
        assert_eq!(agent::status().grant(name).state, "waiting");
        assert!(!build.client.log().contains(STARTED), "{name} began too soon");
        build
    }

    #[track_caller]
    pub fn finish(mut self) -> Outcome {
        self.client.wait_for_log(STARTED);
        sh(&format!("cd /tmp/guix-build-{}.drv-*/; [ ! -d top ] || cd top; : >go", self.name));
        self.client.wait().succeeded()
    }
}
