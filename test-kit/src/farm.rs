//! Builders and dispatchers in mount namespaces of the one guest. Each has its own stores, and a
//! builder has its own agent and sshd too, at its own loopback address.

use std::fs;
use std::path::Path;

use super::guix::QUICK_GUILE;
use super::nix::{self, Derivation};
use super::{Build, Process, Shell, Status, attempt, sh, wait_until};

pub const ROOT: &str = "/var/lib/farm";
const PROGRAMS: &str = "/opt/vm-tests/product";
pub const PORT: u16 = 2222;

/// The builders share one kernel, and so one load.
const ALWAYS_WELL: &str = "[health]\noverload_threshold = false\nmax_memory_pressure = false";

/// Dropping it ends all that runs on it.
pub struct Host {
    name: &'static str,
    pub directory: String,
}

impl Host {
    fn new(name: &'static str) -> Host {
        let host = Host { name, directory: format!("{ROOT}/{name}") };
        if Path::new(&host.directory).exists() {
            host.power_off();
        }
        for part in ["nix", "etc-nix", "gnu", "var-guix"] {
            fs::create_dir_all(format!("{}/{part}", host.directory)).unwrap();
        }
        host
    }

    /// Starts the process whose namespace is the host's.
    pub fn boot(&self, command: &str) {
        let Host { name, directory } = self;
        sh(&format!(
            "systemd-run --quiet --collect --unit farm_{name} --slice farm_{name} --service-type exec \
             -p Delegate=yes -p TemporaryFileSystem=/run -p 'BindPaths={directory}/nix:/nix \
             {directory}/etc-nix:/etc/nix {directory}/gnu:/gnu/store {directory}/var-guix:/var/guix' {command}"
        ));
    }

    pub fn power_off(&self) {
        let Host { name, directory } = self;
        attempt(&format!(
            "systemctl kill --signal KILL farm_{name}.slice || true
            systemctl stop farm_{name}.slice; rm -rf {directory}"
        ));
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.power_off();
    }
}

pub struct Builder {
    pub host: Host,
    pub address: String,
    /// Of its store's URI.
    pub scheme: &'static str,
    pub user: &'static str,
    /// Columns 4 and 5 of its line.
    pub jobs_and_speed: &'static str,
    /// The prefix that runs a command there.
    enter: String,
}

impl Builder {
    /// It listens on 127.0.0.`number`.
    pub fn start(name: &'static str, number: u8, features: &str) -> Builder {
        let (host, address) = (Host::new(name), format!("127.0.0.{number}"));
        let directory = host.directory.clone();
        let write =
            |name: &str, text: String| fs::write(format!("{directory}/{name}"), text).unwrap();
        write(
            "config.toml",
            format!("features = '{features}'\nhistory = '{directory}/history'\n{ALWAYS_WELL}"),
        );
        // Two stores that lent out the same build users would kill each other's builds.
        write(
            "etc-nix/nix.conf",
            nix::own_config() + "build-users-group =\n!include /run/buildgovernor/nix.conf\n",
        );
        write(
            "sshd_config",
            format!(
                "ListenAddress {address}:{PORT}\nAuthorizedKeysFile {ROOT}/key.pub\nStrictModes no\n\
                 KexAlgorithms curve25519-sha256\nSetEnv PATH={PROGRAMS}:/usr/bin {QUICK_GUILE}\n\
                 PidFile {directory}/sshd.pid\n"
            ),
        );
        if !Path::new(ROOT).join("key").exists() {
            sh(&format!("ssh-keygen -q -t ed25519 -N '' -f {ROOT}/key"));
        }
        host.boot(&format!(
            "{PROGRAMS}/buildgovernor daemon --config {directory}/config.toml --pid-file {directory}/pid"
        ));
        let pid = || fs::read_to_string(format!("{directory}/pid"));
        wait_until("its agent is ready", || pid().is_ok());
        let enter = format!("nsenter --mount --target {}", pid().unwrap().trim());
        let builder =
            Builder { host, address, scheme: "ssh-ng", user: "root", jobs_and_speed: "- -", enter };
        builder.serve(&format!(
            "sh -c 'mkdir /run/sshd; exec /usr/sbin/sshd -D -f {directory}/sshd_config'"
        ));
        wait_until("its sshd listens", || Path::new(&directory).join("sshd.pid").exists());
        builder
    }

    /// Puts `lines` before any that were added earlier.
    pub fn configure_sshd(&self, lines: &str) {
        let path = format!("{}/sshd_config", self.host.directory);
        let text = fs::read_to_string(&path).unwrap();
        let (own, added) = text.split_at(text.find("Match ").unwrap_or(text.len()));
        fs::write(path, [own, lines, added].concat()).unwrap();
        let pid_file = format!("{}/sshd.pid", self.host.directory);
        sh(&format!("pid=$(cat {pid_file}); rm {pid_file}; kill -HUP $pid"));
        wait_until("its sshd listens again", || Path::new(&pid_file).exists());
    }

    /// Starts a daemon there.
    pub fn serve(&self, command: &str) {
        let (name, enter) = (self.host.name, &self.enter);
        sh(&format!("systemd-run --quiet --collect --slice farm_{name} {enter} {command}"));
    }

    #[track_caller]
    pub fn sh(&self, command: &str) -> String {
        sh(&format!("{} {command}", self.enter))
    }

    pub fn status(&self) -> Status {
        serde_json::from_str(&self.sh("buildgovernor status --json | tr -d ' \\n'")).unwrap()
    }

    /// A command of the builder's own, of which no dispatcher knows.
    #[track_caller]
    pub fn hold(&self, needs: &str) -> Build {
        let name = format!("own-{}", self.host.name);
        let run = format!("{} buildgovernor run --name {name} --need {needs} --", self.enter);
        let mut build = Build::under(&name, &run);
        build.wait_until_running();
        build
    }

    /// Waits for the build to start, and says whether it runs on this builder.
    #[track_caller]
    pub fn runs(&self, build: &mut Shell) -> bool {
        let cgroup = fs::read_to_string(format!("/proc/{}/cgroup", build.pid().as_raw_nonzero()));
        let agents = format!("/farm_{}.service/buildgovernor/builds/", self.host.name);
        cgroup.unwrap().contains(&agents)
    }

    /// Its line in a machines file. That lists no features, since they come from its agent.
    pub fn line(&self) -> String {
        let host_key = sh("base64 -w0 /etc/ssh/ssh_host_ed25519_key.pub");
        format!(
            "{}://{}@{}:{PORT} x86_64-linux {ROOT}/key {} - - {host_key}\n",
            self.scheme, self.user, self.address, self.jobs_and_speed
        )
    }
}

pub struct Dispatcher {
    pub fleet: Process,
    pub host: Host,
}

impl Dispatcher {
    /// Returns once it has heard from all of them.
    pub fn start(name: &'static str, builders: &[&Builder]) -> Dispatcher {
        let dispatcher = Dispatcher::spawn(name, builders);
        wait_until("it has heard from its builders", || {
            dispatcher.max_jobs().iter().filter(|jobs| **jobs > 0).count() == builders.len()
        });
        dispatcher
    }

    pub fn spawn(name: &'static str, builders: &[&Builder]) -> Dispatcher {
        let host = Host::new(name);
        let directory = &host.directory;
        let lines: String = builders.iter().map(|builder| builder.line()).collect();
        fs::write(format!("{directory}/machines"), lines).unwrap();
        let serve = format!("--machines {directory}/machines serve --directory {directory}/fleet");
        let fleet = Process::spawn(name, &format!("buildgovernor fleet {serve}"));
        Dispatcher { fleet, host }
    }

    /// The path of a file that `fleet serve` writes.
    pub fn file(&self, name: &str) -> String {
        format!("{}/fleet/{name}", self.host.directory)
    }

    /// The job slots of each builder, from the file for Hydra.
    pub fn max_jobs(&self) -> Vec<u32> {
        let text = fs::read_to_string(self.file("hydra-machines")).unwrap_or_default();
        text.lines().map(|line| line.split(' ').nth(3).unwrap().parse().unwrap()).collect()
    }

    /// Waits until each file says which builders have room. The one for distcc is written last.
    #[track_caller]
    pub fn wait_for_room_on(&self, builders: &[&Builder]) {
        wait_until("the dispatcher knows who has room", || {
            let hosts = fs::read_to_string(self.file("distcc-hosts")).unwrap();
            hosts.matches('/').count() == builders.len()
                && builders.iter().all(|builder| hosts.contains(&builder.address))
        });
    }

    pub fn has_built(&self, name: &str) -> bool {
        let store = fs::read_dir(format!("{}/store/nix/store", self.host.directory));
        let mut paths = store.unwrap().map(|entry| entry.unwrap().file_name());
        paths.any(|path| path.to_string_lossy().ends_with(&format!("-{name}")))
    }

    pub fn build(&self, derivations: &[&Derivation]) -> Process {
        let list: Vec<_> = derivations.iter().map(|it| it.expression()).collect();
        self.build_expression(&format!("[ {} ]", list.join(" ")), &self.hook_option())
    }

    pub fn hook_option(&self) -> String {
        let directory = self.file("");
        format!("--option build-hook '{PROGRAMS}/buildgovernor build-hook --directory {directory}'")
    }

    /// It has no job slots of its own.
    pub fn build_expression(&self, expression: &str, options: &str) -> Process {
        let Host { name, directory } = &self.host;
        let machines = self.file("nix-machines");
        Process::spawn(
            name,
            &format!(
                "nix-build --no-out-link --store {directory}/store -j0 --builders @{machines} \
                 --option build-poll-interval 1 {options} -E '{expression}'"
            ),
        )
    }
}
