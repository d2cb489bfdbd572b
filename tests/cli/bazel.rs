use super::*;

const ONE_GPU: &str = "features = 'cpu:8 mem:8 gpu:1'";

#[test]
fn the_wrapper_takes_bazels_spelling() {
    let script = "export TEST_TARGET=//a:b BUILDGOVERNOR_NEEDS=test.resources:gpu
        buildgovernor bazel-test --need resources:memory:512 sh -c 'cat $BUILDGOVERNOR_DIR/grant'";
    let grant: serde_json::Value =
        serde_json::from_str(&under_agent(ONE_GPU, script).stdout).unwrap();
    assert_eq!(grant["name"], "//a:b");
    assert_eq!(grant["needs"], serde_json::json!(["gpu:1"]));
    assert_eq!(grant["held"]["mem"], 512 << 20);
}

#[test]
fn bazels_amounts_never_refuse_or_cap_a_test() {
    let script = "export TEST_TARGET=//a:new; : >targets.json
        needs() { buildgovernor bazel-test \"$@\" sh -c 'cat $BUILDGOVERNOR_DIR/grant' | grep -o '\"needs[^]]*.'; }
        needs --need resources:cpu:64,resources:memory:99000
        needs --need resources:gpu:2,resources:unheard-of:1,resources:Not/Ours:1
        needs --need mem:1,resources:memory:2048
        needs --targets targets.json";
    let expected =
        ["[]", r#"["gpu:1"]"#, r#"["mem:2"]"#, "[]"].map(|it| format!("\"needs\":{it}\n"));
    assert_eq!(under_agent(ONE_GPU, script).stdout, expected.concat());
}

/// A test rule of its own, since even `sh_test` comes from the network.
const RULE: &str = r##"
def _probe(ctx):
    ctx.actions.write(ctx.outputs.executable, "#!/bin/sh -e\n" + ctx.attr.script, True)

probe_test = rule(_probe, test = True, attrs = {"script": attr.string()})
"##;

/// The first test keeps the GPU until both workspaces have one in line or running.
const BUILD: &str = r#"
load("//:rule.bzl", "probe_test")

SCRIPT = """mkdir $SHARED/in-use; echo $TEST_TARGET >>$SHARED/ran
until [ -e $SHARED/go ]; do sleep 0.1; done; sleep 0.3; rmdir $SHARED/in-use"""

probe_test(name = "tagged", script = SCRIPT, tags = ["resources:gpu:1"], target_compatible_with = ["//host:has_gpu"])
probe_test(name = "property", script = SCRIPT, exec_properties = {"test.resources:gpu": "1"})

# Only linux-sandbox gives a test a first process of its own.
probe_test(
    name = "large",
    script = "grep -q linux-sandbox /proc/1/comm; dd if=/dev/zero of=/dev/null bs=120M count=1",
    tags = ["resources:memory:100", "cpu:64", "manual"],
)
"#;

const TWO_WORKSPACES: &str = r#"
mkdir shared
for workspace in one two; do (
    mkdir -p $workspace/host; cp BUILD rule.bzl $workspace; cd $workspace
    touch WORKSPACE
    buildgovernor export bazel-platform >host/BUILD
    buildgovernor export bazelrc --targets targets.json >.bazelrc
    echo "common --noenable_bzlmod --repository_disable_download
        test --test_env=LD_LIBRARY_PATH --test_env=SHARED=$OLDPWD/shared --test_output=errors
        test --sandbox_add_mount_pair=$OLDPWD/shared --sandbox_writable_path=$OLDPWD/shared" >>.bazelrc
    bazel() { command bazel --max_idle_secs=10 --output_user_root=$OLDPWD/cache "$@"; }
    bazel query 'tests(//...)' --output=streamed_jsonproto >targets.json
    bazel test --platforms=//host //:all; bazel test --platforms=//host //:large; bazel shutdown
) & clients="$clients $!"; done
until buildgovernor status | grep -q '1 running, [23] waiting'; do kill -0 $clients; sleep 0.1; done
touch shared/go
for client in $clients; do wait $client; done
sort shared/ran
"#;

#[test]
#[ignore = "needs Bazel 7; scripts/test-peers runs it"]
fn two_workspaces_take_turns_on_one_gpu() {
    let files =
        [("c.toml", ONE_GPU), ("rule.bzl", RULE), ("BUILD", BUILD), ("script", TWO_WORKSPACES)];
    let outcome = shell_for(240, &files, "buildgovernor daemon --config c.toml -- sh -e script");
    assert_eq!(outcome.code, Some(0));
    assert_eq!(outcome.stdout.matches("//:tagged\n").count(), 2);
    assert_eq!(outcome.stdout.matches("//:property\n").count(), 2);
}
