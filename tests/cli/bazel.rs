use super::*;

const ONE_GPU: &str = "features = 'cpu:8 mem:8 gpu:1'";

#[test]
fn the_wrapper_takes_bazels_spelling() {
    let script = "export TEST_TARGET=//a:b BUILDGOVERNOR_NEEDS=test.resources:gpu
        buildgovernor bazel-test --need resources:memory:512 sh -c 'cat $BUILDGOVERNOR_DIR/grant'";
    let grant: serde_json::Value =
        serde_json::from_str(&under_agent(ONE_GPU, script).stdout).unwrap();
    assert_eq!(grant["name"], "//a:b");
    assert_eq!(grant["needs"], serde_json::json!(["gpu:1", "mem:512M"]));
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
"#;

const TWO_WORKSPACES: &str = r#"
for workspace in one two; do (
    mkdir -p $workspace/host; cp BUILD rule.bzl $workspace; cd $workspace
    touch WORKSPACE
    buildgovernor export bazel-platform >host/BUILD
    buildgovernor export bazelrc --targets targets.json >.bazelrc
    echo "common --noenable_bzlmod --repository_disable_download
        test --test_env=LD_LIBRARY_PATH --test_env=SHARED=$OLDPWD --test_output=errors
        test --sandbox_add_mount_pair=/tmp --sandbox_writable_path=$OLDPWD" >>.bazelrc
    bazel() { command bazel --max_idle_secs=10 --output_user_root=$OLDPWD/cache "$@"; }
    bazel query 'tests(//...)' --output=streamed_jsonproto >targets.json
    bazel test --platforms=//host //:all; bazel shutdown
) & clients="$clients $!"; done
until buildgovernor status | grep -q '1 running, [23] waiting'; do kill -0 $clients; sleep 0.1; done
touch go
for client in $clients; do wait $client; done
sort ran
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
