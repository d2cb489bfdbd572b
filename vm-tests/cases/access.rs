//! Anyone may read. Root and the group `buildgovernor` may acquire.

use crate::harness::cases;
use crate::kit::Via::Run;
use crate::kit::agent::{self, USUAL_OFFER};
use crate::kit::bus::{GOVERNOR, GRANT, ROOT};
use crate::kit::{Build, MIB, TOOLS, as_user, attempt, cgroups, sh};

cases![
    stranger_may_read,
    stranger_may_not_acquire,
    member_may_acquire,
    only_root_may_cancel_for_others,
    gate_directory_is_its_owners_alone,
    users_own_sandbox_is_not_believed,
];

fn stranger_may_read() {
    agent::offer(USUAL_OFFER);
    let build = Run.running("visible", "mem:64M");
    attempt(&as_user("stranger", "buildgovernor status")).succeeded().said("visible");
    let capacity = format!("busctl get-property {GOVERNOR} {ROOT} {GOVERNOR} Capacity");
    attempt(&as_user("stranger", &capacity)).succeeded().said("536870912");
    build.finish();
}

fn stranger_may_not_acquire() {
    agent::offer(USUAL_OFFER);
    let run = as_user("stranger", "buildgovernor run --need mem:64M -- echo ran");
    assert_eq!(attempt(&run).exited(125).stdout, "");
    let acquire =
        format!("busctl call {GOVERNOR} {ROOT} {GOVERNOR} Acquire 'asa{{sv}}' 1 mem:64M 0");
    attempt(&as_user("stranger", &acquire)).failed();
    sh(&as_user("member", &acquire));
}

fn member_may_acquire() {
    agent::offer(USUAL_OFFER);
    let mut build = members_build();
    assert_eq!(build.sh("id -u"), sh("id -u member"));
    assert_eq!(cgroups::memory_limit(build.pid()), Some(64 * MIB));
    build.finish();
}

fn only_root_may_cancel_for_others() {
    agent::offer(USUAL_OFFER);
    let (roots, members) = (Run.running("roots", "mem:64M"), members_build());
    let status = agent::status();
    let cancel = |name| {
        let path = format!("{ROOT}/grants/{}", status.grant(name).id);
        // Unlike busctl, dbus-send prints an error's name.
        format!("dbus-send --system --print-reply --dest={GOVERNOR} {path} {GRANT}.Cancel")
    };
    attempt(&as_user("member", &cancel("roots"))).failed().said("AccessDenied");
    roots.finish();
    sh(&cancel("members"));
    members.outcome().failed();
}

fn gate_directory_is_its_owners_alone() {
    agent::offer(USUAL_OFFER);
    let mut build = members_build();
    let read = format!("cat {}/grant", agent::status().grant("members").directory());
    // The owner goes first, so that the kernel has the entries cached.
    build.sh(&read);
    attempt(&as_user("stranger", &read)).failed();
    build.finish();
}

/// Any user can be PID 1 of a namespace, look at the doorbell and call exec, as a sandbox does.
fn users_own_sandbox_is_not_believed() {
    agent::offer(USUAL_OFFER);
    let imitation = format!(
        "name=imitation requiredSystemFeatures=mem:512M unshare --map-root-user --pid --fork \
         --mount {TOOLS}/sh -c 'test -e /run/buildgovernor/gate/doorbell; exec \"$@\"' -"
    );
    let mut build = Build::under("imitation", &as_user("stranger", &imitation));
    assert_eq!(build.sh("echo $$"), "1");
    assert!(agent::status().is_idle());
    build.finish();
}

fn members_build() -> Build {
    let run = as_user("member", "buildgovernor run --name members --need mem:64M --");
    let mut build = Build::under("members", &run);
    build.wait_until_running();
    build
}
