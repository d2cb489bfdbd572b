//! The module in nixos/, evaluated by real Nix on a stand-in for nixpkgs, and then run.

use std::fs;

use test_kit::CHECKOUT;
use test_kit::Via::Nix;
use test_kit::farm::Builder;
use test_kit::nix;
use test_kit::{Outcome, agent, assert_contains, attempt, cases, sh, wait_until};

cases![
    bad_values_fail_at_evaluation,
    a_file_that_the_agent_would_refuse_fails_the_build,
    every_option_renders_and_text_stays_text,
    the_bare_switch_governs_and_a_later_switch_loses_no_build,
    a_broken_agent_does_not_stop_a_rebuild,
    a_dispatcher_follows_its_builders,
    the_daemons_lose_nothing_that_they_were_given,
    hydras_builder_is_promised_what_can_run,
    the_vm_test_outlives_an_out_of_memory_kill,
];

const LIX: &str = r#"nix.package = { pname = "lix"; version = "2.95.1"; };"#;
const EXPRESSION: &str = "/tmp/nixos-case.nix";

/// `configuration` is the body of a module in which the service is enabled.
fn with_system(command: &str, configuration: &str) -> Outcome {
    let enabled = "{ services.buildgovernor.enable = true; }";
    let module = format!("{{ imports = [ {enabled} ]; {configuration} }}");
    println!("--- configuration\n{configuration}");
    fs::write(
        EXPRESSION,
        format!("import {CHECKOUT}/vm-tests/nixos/stand-in {{ configuration = {module}; }}"),
    )
    .unwrap();
    attempt(&format!("{command} {EXPRESSION} --attr root"))
}

fn try_build_system(configuration: &str) -> Outcome {
    with_system("nix-build --no-out-link --option sandbox false", configuration)
}

/// Returns the tree of its files.
pub fn build_system(configuration: &str) -> String {
    try_build_system(configuration).succeeded().stdout.trim().to_owned()
}

pub fn evaluate_helper(expression: &str) -> serde_json::Value {
    fs::write(EXPRESSION, format!("with (import {CHECKOUT} {{ }}).lib; {expression}")).unwrap();
    serde_json::from_str(&sh(&format!("nix-instantiate --eval --strict --json {EXPRESSION}")))
        .unwrap()
}

/// `expression` has the system's `config`.
fn evaluate_system(configuration: &str, expression: &str) -> serde_json::Value {
    let module =
        format!("{{ imports = [ {{ {configuration} }} ]; services.buildgovernor.enable = true; }}");
    evaluate_helper(&format!(
        "with import {CHECKOUT}/vm-tests/nixos/stand-in {{ configuration = {module}; }}; {expression}"
    ))
}

/// The guest, running what the module generates. Dropping it takes that away again.
struct System {
    tree: String,
}

impl System {
    fn boot(configuration: &str) -> System {
        agent::uninstall();
        let system = System { tree: build_system(&System::with_own_nix_settings(configuration)) };
        system.activate();
        sh("systemctl reload dbus.service; systemctl restart nix-daemon.service");
        system
    }

    /// Does what `switch-to-configuration` does when only a reload trigger has changed.
    fn switch(&mut self, configuration: &str) {
        self.tree = build_system(&System::with_own_nix_settings(configuration));
        self.activate();
        sh("systemctl reload buildgovernor.service");
    }

    fn with_own_nix_settings(configuration: &str) -> String {
        format!(
            "nix.extraOptions = ''{}''; {configuration}",
            nix::own_config().replace("max-jobs = 4\n", "")
        )
    }

    fn activate(&self) {
        sh(&format!("cp -rP --remove-destination {}/etc /; systemctl daemon-reload", self.tree));
    }

    /// Waits for the module's own units to restart nix-daemon, which the kit would otherwise do.
    fn changing_nix_settings(&mut self, change: impl FnOnce(&mut System)) {
        let daemon = || sh("systemctl show --property MainPID --value nix-daemon.service");
        let before = daemon();
        change(self);
        wait_until("nix-daemon restarts", || ![before.as_str(), "0"].contains(&daemon().as_str()));
        nix::assume_daemon_is_fresh();
    }
}

impl Drop for System {
    fn drop(&mut self) {
        attempt(&format!(
            "set +e
            systemctl stop buildgovernor-nix-settings.path buildgovernor.service buildgovernor-fleet.service
            systemctl stop buildgovernor-builds.scope
            umount --lazy /run/buildgovernor/gate
            cd {}; find etc ! -type d -printf '/%p\\n' | xargs rm -f
            rmdir /etc/buildgovernor/config.d
            rm -rf /var/lib/buildgovernor-fleet
            rm -rf /run/buildgovernor /run/buildgovernor-nix-settings.seen /etc/systemd/system/buildgovernor*
            systemctl daemon-reload; systemctl reset-failed",
            self.tree
        ));
        fs::write(nix::CONFIG, nix::own_config()).unwrap();
    }
}

fn bad_values_fail_at_evaluation() {
    let own = |setting: &str| format!("services.buildgovernor.{setting};");
    for (configuration, message) in [
        (own("feature = [ ]"), "`services.buildgovernor.feature' does not exist"),
        (own(r#"features = [ "mem:0" ]"#), "never zero"),
        (own(r#"features = [ "cpu:2 mem:4" ]"#), "one to a string"),
        (own(r#"features = [ "mem:4" "mem=8" ]"#), "more than one amount for: mem"),
        (own(r#"devices.gpu.shared = [ "kfd" ]"#), "absolute path"),
        (own("devices.gpu = { }"), "devices.gpu has no node"),
        (own(r#"rules = [ { needs = [ "mem:4" ]; } ]"#), "has no `name` or `feature`"),
        (own(r#"settings.features = "kvm""#), "Set services.buildgovernor.features instead"),
        (own(r#"users.ci.limit = [ "mem:0" ]"#), "users.ci.limit"),
        (own(r#"fragments."../a" = { }"#), "fragments has `../a`"),
        (own("governDistcc = true"), "needs services.distccd.enable"),
        (own("governGuix = true"), "needs services.guix.enable"),
        (format!("{LIX} {}", own("buildHook = true")), "Lix cannot speak"),
        ("nix.settings.sandbox = false;".into(), "nix.settings.sandbox is false"),
        (
            "systemd.services.buildgovernor.serviceConfig.PrivateTmp = true;".into(),
            "sets PrivateTmp",
        ),
    ] {
        let outcome = with_system("nix-instantiate", &configuration).failed();
        // The trace before it quotes the module's source, messages included.
        assert_contains(outcome.stderr.rsplit("error:").next().unwrap(), message);
    }
}

fn a_file_that_the_agent_would_refuse_fails_the_build() {
    try_build_system(r#"services.buildgovernor.settings.memory_reserv = "1G";"#)
        .failed()
        .said("memory_reserv");
    try_build_system("services.buildgovernor.fragments.heavy.users.ci.weight = 11;")
        .failed()
        .said("config.d/heavy.toml:");
}

fn every_option_renders_and_text_stays_text() {
    let tree = build_system(
        r#"services.guix.enable = true;
        services.distccd.enable = true;
        services.buildgovernor = {
          governDistcc = true;
          features = [ "mem:32" "dongle:2" ];
          group = "domain users";
          devices.gpu = { units = [ [ "/dev/a \"b\"" ] ]; shared = [ "/dev/kfd" ]; paths = [ "/run/opengl-driver" ]; };
          devices.dongle.proxy = "/dev/ttyUSB0";
          devices.card.discover = [ "amd" ];
          rules = [ { name = "it's \"a\" \\ $(näme) *"; needs = [ "mem:24" ]; } { feature = "kvm"; priority = -2; restart = false; } ];
          settings.groups = [ "test" "bench" ];
          users = { "*" = { limit = [ "mem:8" ]; maxBuilds = 2; }; ci.limit = [ ]; };
          unixGroups."domain users".weight = 3;
        };"#,
    );
    let expected = toml::toml! {
        features = ["mem:32", "dongle:2"]
        acquire_group = "domain users"
        acquire_users = ["distcc"]
        groups = ["test", "bench"]
        rule = [{ name = "it's \"a\" \\ $(näme) *", needs = ["mem:24"] }, { feature = "kvm", priority = -2, restart = false }]
        users = { "*" = { limit = ["mem:8"], max_builds = 2 }, ci = { limit = [] } }
        unix_groups = { "domain users" = { weight = 3 } }
        [devices]
        gpu = { units = [["/dev/a \"b\""]], shared = ["/dev/kfd"], paths = ["/run/opengl-driver"] }
        dongle = { proxy = "/dev/ttyUSB0" }
        card = { discover = ["amd"] }
    };
    assert_eq!(
        sh(&format!("cat {tree}{}", agent::CONFIG)).parse::<toml::Table>().unwrap(),
        expected
    );

    let environment = sh(&format!(
        "cat $(sed -n 's/^EnvironmentFile=//p' {tree}/etc/systemd/system/distccd.service) </dev/null"
    ));
    assert_contains(&environment, "DISTCC_CMDLIST_NUMWORDS=4");
    let wrapper = sh(&format!("{environment}\ncat $(PATH=$DISTCCD_PATH; command -v gcc)"));
    assert_contains(&wrapper, "-- '/usr/bin/gcc'");

    let units = "buildgovernor.slice buildgovernor.service buildgovernor-nix-settings.path guix-daemon.service";
    let complaints = sh(&format!(
        "SYSTEMD_UNIT_PATH={tree}/etc/systemd/system: systemd-analyze verify --man=no {units} 2>&1"
    ));
    assert_eq!(complaints, "");
}

fn the_daemons_lose_nothing_that_they_were_given() {
    // A stock guix-daemon has one slot, and so serves a client for each build user.
    for (clients, slots) in [(10, 16), (100, 4), (600, 1)] {
        let guix = evaluate_system(
            &format!("services.guix = {{ enable = true; nrBuildUsers = {clients}; }};"),
            r#"with config.services.guix; with builtins;
            [ extraArgs (nrBuildUsers + length (filter (it: it.extraGroups == [ group ]) (attrValues config.users.users))) ]"#,
        );
        assert_eq!(guix, serde_json::json!([[format!("--max-jobs={slots}")], clients * slots]));
    }

    let nix = evaluate_system(
        r#"nix = { extraOptions = "max-jobs = 3"; daemonUser = "nix"; };"#,
        "[ config.nix.extraOptions config.services.buildgovernor.settings.daemon_users or null ]",
    );
    assert_contains(nix[0].as_str().unwrap(), "nix-jobs.conf\nmax-jobs = 3\n");
    assert_eq!(nix[1], serde_json::json!(["nix"]));

    let fleet = format!("{LIX} services.buildgovernor.fleet.enable = true;");
    let options = evaluate_system(&fleet, "config.nix.extraOptions").to_string();
    assert!(options.contains("builders = ") && !options.contains("build-hook"), "{options}");
}

fn hydras_builder_is_promised_what_can_run() {
    let settings = evaluate_system(
        r#"services.hydra-builder.enable = true;
        services.buildgovernor = { features = [ "cpu:64" "mem=32768MiB" ]; settings.health.speed = 2; };"#,
        "[ config.services.hydra-builder.settings config.systemd.services.hydra-builder.after ]",
    );
    let limits = serde_json::json!({"maxJobs": 16, "memPsiThreshold": 50.0, "speedFactor": 2});
    assert_eq!(settings, serde_json::json!([limits, ["buildgovernor.service"]]));
}

/// NixOS gives its test guests 2, with which a kill inside a cgroup panics the kernel.
fn the_vm_test_outlives_an_out_of_memory_kill() {
    let setting = evaluate_helper(&format!(
        r#"let lib.mkForce = value: value; test = import {CHECKOUT}/vm-tests/nixos/nixos-test.nix {{ inherit lib; }};
        in (test.nodes.machine {{ pkgs = null; }}).boot.kernel.sysctl."vm.panic_on_oom" or 2"#
    ));
    assert_eq!(setting, 0);
}

fn the_bare_switch_governs_and_a_later_switch_loses_no_build() {
    let mut system = System::boot("");
    system.changing_nix_settings(|_| drop(sh("systemctl start buildgovernor.service")));
    let agent_pid = agent::pid();
    sh("busctl status org.buildgovernor.Governor1");
    assert_eq!(nix::setting("max-jobs"), "8");

    // `big-parallel` is the user's own feature, and the kit's shell comes by the user's own sandbox paths.
    let mut survivor = Nix.running("survivor", "mem:64M big-parallel");
    system.changing_nix_settings(|system| {
        system.switch(r#"services.buildgovernor.fragments.more.features = [ "licence:1" ];"#)
    });
    assert_eq!(agent::pid(), agent_pid);

    let holder = Nix.running("holder", "licence:1");
    let queued = Nix.waiting("queued", "licence:1");
    sh("systemctl restart buildgovernor.service");
    holder.finish();
    queued.finish();
    survivor.begin("probe allocate 128");
    survivor.outcome().failed().said("buildgovernor: out of memory");
}

fn a_broken_agent_does_not_stop_a_rebuild() {
    let mut system = System::boot("");
    system.changing_nix_settings(|_| drop(sh("systemctl start buildgovernor.service")));

    // The rescue in docs/nixos.md, with the gate dead.
    sh("systemctl stop buildgovernor; systemctl kill --signal KILL buildgovernor-builds.scope");
    system.changing_nix_settings(|_| drop(sh("rm /run/buildgovernor/nix.conf")));
    let mut rebuild = Nix.running("rebuild", "");
    rebuild.sh("[ ! -e $gate ]");
    rebuild.finish();
    assert_eq!(agent::pid(), 0);
}

fn a_dispatcher_follows_its_builders() {
    let builder = Builder::start("big", 2, "cpu:4 mem:512M licence:1");
    // The builder has only what `nix.sshServe` gives it, and then what the module adds.
    builder.configure_sshd("Match User root\nForceCommand nix-daemon --stdio\nMatch All\n");
    fs::write("/tmp/machines", builder.line()).unwrap();
    assert_contains(&sh("buildgovernor fleet --machines /tmp/machines"), "may only run Nix");
    let serving = r#"nix.sshServe = { enable = true; protocol = "ssh-ng"; };"#;
    let given = evaluate_system(
        serving,
        "[ config.services.openssh.extraConfig config.users.groups.buildgovernor.members ]",
    );
    assert_eq!(given[1], serde_json::json!(["nix-ssh"]));
    let lines = given[0].as_str().unwrap().replace("nix-ssh", "root");
    let program = lines.split_whitespace().find(|it| it.ends_with("/buildgovernor")).unwrap();
    builder.configure_sshd(&lines.replace(program, "buildgovernor"));

    let fleet = format!("{{ enable = true; machines = {:?}; }}", builder.line());
    let _system = System::boot(&format!("services.buildgovernor.fleet = {fleet};"));
    nix::assume_daemon_is_fresh();
    sh("systemctl start buildgovernor-fleet.service");
    builder.sh("buildgovernor drain");

    let mut build = Nix.submit("licensed", "licence:1");
    build.client.wait_for_log("licensed is postponed: ssh-ng://root@127.0.0.2:2222: ");
    builder.sh("buildgovernor undrain");
    assert!(builder.runs(&mut build));
    build.finish();
}
