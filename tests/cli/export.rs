use super::*;

#[test]
fn this_host_is_described_to_each_dispatcher() {
    let script = "echo 'ssh-ed25519 AAAA root@a' >key.pub
        buildgovernor export nix-machines ssh-ng://nix@a --system s --key /k --host-key key.pub
        buildgovernor export distcc-hosts a:4000
        buildgovernor export guix-machines me@a:22 --system s --host-key key.pub | tr -d \\' | xargs
        buildgovernor export bazelrc | grep local_resources | xargs";
    let config =
        "features = 'cpu:1 mem:64M'\ngroups = []\n[health]\nspeed = 2\noverload_threshold = false";
    assert_eq!(
        Vec::from_iter(under_agent(config, script).stdout.lines()),
        [
            "ssh-ng://nix@a s /k 1 2 cpu,cpu:1,cpu=1,mem,mem:64M,mem=64M - c3NoLWVkMjU1MTkgQUFBQSByb290QGEK",
            "a:4000/1",
            "(list (build-machine (name a) (port 22) (user me) (host-key ssh-ed25519 AAAA root@a) (systems (s)) \
             (overload-threshold #f) (parallel-builds 1) (speed 2.000) (features (cpu cpu=1 mem mem=64M))) )",
            "build --local_resources=cpu=1 build --local_resources=memory=64",
        ]
    );
}

#[test]
fn a_file_with_counts_is_expanded_and_a_bad_one_leaves_the_output_alone() {
    let script =
        "expand() { buildgovernor export nix-machines --from $1 --groups '' --output out; }
        expand good; expand bad || echo $?; expand cycle || echo $?; cat out";
    let files = [
        ("good", "a x - 2 1 gpu:2,cuda:sm_86 # b\n"),
        ("bad", "@good\n\nb x - 2 fast"),
        ("cycle", "@good; @cycle"),
    ];
    let outcome = shell(&files, script);
    assert_eq!(outcome.stdout, "1\n1\na x - 2 1 gpu,gpu:1,gpu=1,gpu:2,gpu=2,cuda:sm_86 - -\n");
    assert!(outcome.stderr.contains("bad:3: the speed (column 5) is `fast`"));
    assert!(outcome.stderr.contains("cycle:1: including cycle makes a cycle"));
}

#[test]
fn hydras_builder_is_promised_no_more_steps_than_usually_fit() {
    let settings =
        under_agent("features = 'cpu:16 mem:6 gpu:1'", "buildgovernor export hydra-builder");
    let settings: toml::Table = settings.stdout.parse().unwrap();
    assert_eq!(settings["maxJobs"].as_integer(), Some(3));
    assert!(settings["supportedFeatures"].as_array().unwrap().contains(&"gpu:1".into()));
}
