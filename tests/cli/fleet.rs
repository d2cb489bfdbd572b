//! Each builder is a private agent, and `ssh` a script that leads to it. The guests have real ssh.

use super::*;

const SSH: &str = r#"#!/bin/sh
shift $(($# - 3)); host=$1; shift
[ ! -e $host.script ] || exec sh $host.script
[ -s $host.socket ] || { echo "ssh: connect to host $host: No route to host" >&2; exit 255; }
BUILDGOVERNOR_SOCKET=$(cat $host.socket) exec "$@"
"#;

/// `hold HOST NEEDS` lasts until `release HOST`.
const FARM: &str = r#"chmod +x ssh; PATH=$PWD:$PATH
trap 'set +e; kill $(cat *.pid) 2>/dev/null; wait' EXIT
eventually() { until "$@"; do sleep 0.02; done; }
on() { host=$1; shift; BUILDGOVERNOR_SOCKET=$(cat $host.socket) buildgovernor "$@"; }
builder() {
    printf "features = '$2'\n$3\n" | cat - health >$1.toml
    buildgovernor daemon --config $1.toml -- \
        sh -c "echo \$\$ >$1.pid; echo \$BUILDGOVERNOR_SOCKET >$1.socket; exec sleep 60" &
    echo $! >$1.agent; eventually test -s $1.socket
}
hold() {
    on $1 run --need $2 -- sh -c "echo \$\$ >$1-job.pid; exec sleep 60" &
    eventually test -s $1-job.pid
}
release() { kill $(cat $1-job.pid); rm $1-job.pid; }
fleet() { buildgovernor fleet --machines machines "$@"; }
pick() { fleet pick "$@" || echo "status $?"; }
serve() {
    buildgovernor fleet --machines machines serve --directory out 2>>log & echo $! >serve.pid
    eventually test -e out/distcc-hosts
}
has_jobs() { [ "$(cut -d ' ' -f 4 out/hydra-machines | xargs)" = "$1" ]; }
builder big 'cpu:4 mem:8 gpu:1' "[[rule]]\nname = 'vast'\nneeds = 'mem:99'"
builder small 'cpu:2 mem:2'
"#;

fn on_farm(machines: &str, script: &str) -> Outcome {
    let files = [("ssh", SSH), ("health", health::ALWAYS_WELL), ("machines", machines)];
    let outcome = shell(&files, &format!("{FARM}{script}"));
    assert_eq!(outcome.code, Some(0));
    outcome
}

#[test]
fn pick_goes_by_fit_and_then_by_speed_and_load() {
    let script = "pick --need mem:4; pick --need mem:1; pick --need mem:9; pick --need unheard-of
        pick --system riscv64-linux; pick --need gpu:1 --name vast
        hold small mem:2; pick --need mem:1
        on big drain; pick --need mem:1";
    let outcome = on_farm("big\nsmall - - - 4", script);
    assert_eq!(
        outcome.stdout,
        "big\nsmall\nstatus 1\nstatus 1\nstatus 1\nstatus 1\nbig\nstatus 75\n"
    );
    assert!(outcome.stderr.contains("can ever take it (big: it needs mem:99"));
    assert!(outcome.stderr.contains("(small: only mem:0 is free; big: drained)"));
}

#[test]
fn the_last_gpu_is_promised_once_and_its_job_claims_it() {
    let script = "for n in 1 2 3 4 5 6; do pick --need gpu:1 --reserve 1m >picked-$n & picks=\"$picks $!\"; done
        wait $picks; cut -d ' ' -f 1 picked-* | sort | uniq -c | xargs
        on big run --no-wait --need gpu:1 -- true || echo $?
        on big run --no-wait --need gpu:1 --reservation $(sed -n 's/^big //p' picked-*) -- echo claimed
        pick --need gpu:1 --reserve 1m --name job >/dev/null
        on big run --no-wait --need gpu:1 --name job -- echo claimed by name
        pick --need gpu:1";
    assert_eq!(
        on_farm("big;small", script).stdout,
        "1 big 5 status\n75\nclaimed\nclaimed by name\nbig\n"
    );
}

#[test]
fn an_unclaimed_reservation_expires() {
    let script = "pick --need gpu:1 --reserve 0.3 --name lost >/dev/null
        on big run --need gpu:1 -- true; on big why lost";
    assert!(on_farm("big", script).stdout.contains("the reservation expired unclaimed"));
}

#[test]
fn a_host_that_is_dead_or_talks_nonsense_counts_as_full() {
    let script = r#"printf '%s\n' "printf '\033[2JWelcome to this host'; exec cat >/dev/null" >chatty.script
        printf '%s\n' "printf 'l\2\0\1\377\377\377\7\1\0\0\0\0\0\0\0'; exec cat >/dev/null" >vast.script
        hold big mem:3; fleet; fleet --json >json; pick --need mem:8 >&2; cat json"#;
    let outcome = on_farm("big\ndead\nchatty\nvast", script);
    let (table, json) = outcome.stdout.split_at(outcome.stdout.find('{').unwrap());
    let rows: Vec<&str> = table.lines().skip(1).collect();
    assert!(rows[0].contains("cpu:4/4,gpu:1/1,mem:5/8") && rows[0].ends_with("accepting"));
    assert!(rows[1].ends_with("No route to host"));
    assert!(rows[2].contains("which is not D-Bus") && !table.contains('\x1b'));
    assert!(rows[3].ends_with("beyond the limit of 1 MiB"));
    let json: serde_json::Value = serde_json::from_str(json).unwrap();
    let jobs = json["builders"].as_array().unwrap().iter().map(|it| it["max_jobs"].as_u64());
    assert_eq!(Vec::from_iter(jobs), [4, 0, 0, 0].map(Some));
    assert!(outcome.stderr.contains("status 75"));
}

#[test]
fn a_host_that_falls_silent_counts_as_full_until_it_answers() {
    let script = "serve; eventually has_jobs '4 2'
        kill -STOP $(cat big.agent); eventually has_jobs '0 2'
        kill -CONT $(cat big.agent); eventually has_jobs '4 2'; cat log";
    assert!(on_farm("big;small", script).stdout.contains("big counts as full: no answer within"));
}

#[test]
fn hydras_max_jobs_follows_capacity_and_its_features_never_change() {
    let script = "serve; eventually has_jobs '4 2'
        cut -d ' ' -f 1-3,5- out/hydra-machines >features; cp out/nix-machines nix
        jobs_become() {
            eventually has_jobs \"$1\"
            cut -d ' ' -f 1-3,5- out/hydra-machines | cmp - features; cmp out/nix-machines nix
        }
        hold big mem:6,gpu:1; jobs_become '2 2'
        hold small cpu:2; jobs_become '2 0'
        release big; release small; jobs_become '4 2'
        on small drain; jobs_become '4 0'
        kill $(cat big.pid); rm big.socket; jobs_become '0 0'
        kill $(cat serve.pid); wait $(cat serve.pid); jobs_become '4 2'
        serve; jobs_become '0 0'
        builder big 'cpu:4 mem:8 gpu:1'; jobs_become '4 0'
        cat features";
    let features = on_farm("ssh://big\nssh://small", script).stdout;
    let lists: Vec<&str> = features.lines().collect();
    assert!(lists[0].contains(",gpu:1,") && lists[0].contains(",mem:8,"));
    assert!(lists[1].contains(",mem:2,") && !lists[1].contains(",mem:3,"));
}

#[test]
fn a_malformed_file_names_its_line_and_the_last_good_list_stays() {
    let script = "echo small >more; serve; eventually has_jobs '4 2'
        printf '\\nsmall - - many\\n' >more; eventually grep -q 'more:2: max jobs' log
        echo @machines >more; eventually grep -q 'more:1: including .*machines makes a cycle' log
        hold small cpu:2; eventually has_jobs '4 0'
        : >more; eventually has_jobs 4
        kill $(cat serve.pid); wait $(cat serve.pid); cp -r out before
        echo 'big - - 1 1 mem:lots' >machines; fleet serve --directory out || echo $?
        diff -r out before";
    let outcome = on_farm("big\n@more", script);
    assert_eq!(outcome.stdout, "1\n");
    assert!(outcome.stderr.contains("machines:1: `mem:lots` is not a size"));
}

#[test]
fn a_connection_that_goes_half_open_is_made_again() {
    let script = r#"echo 'echo $$ >relay; BUILDGOVERNOR_SOCKET=$(cat big.socket) exec buildgovernor relay' >far.script
        serve; eventually has_jobs 4; first=$(cat relay); kill -STOP $first
        is_back() { sed -n '/far counts as full: no answer within/,$p' log | grep -q 'far offers'; }
        eventually is_back; eventually has_jobs 4
        [ $(cat relay) != $first ]; eventually test ! -e /proc/$first/fd/0"#;
    on_farm("far", script);
}

#[test]
fn a_relay_ends_in_silence_and_leaves_other_commands_to_nix() {
    let script = "mkfifo quiet; on big relay --silence 0.1 <>quiet; echo ended
        export SSH_ORIGINAL_COMMAND='nix-daemon --stdio'; on big relay -- echo forced
        export SSH_ORIGINAL_COMMAND='buildgovernor relay'; on big relay -- echo wrong";
    assert_eq!(on_farm("", script).stdout, "ended\nforced\n");
}

#[test]
fn a_placeholder_for_a_host_key_is_a_warning_and_a_line_of_nix_conf_an_error() {
    let script = "pick; echo 'builders = ssh://big x86_64-linux' >machines; pick";
    let outcome = on_farm("big - - - - - - <base64-host-key>", script);
    assert_eq!(outcome.stdout, "big\nstatus 1\n");
    assert!(outcome.stderr.contains("warning: machines:1: the host key (column 8)"));
    assert!(outcome.stderr.contains("machines:1: this is a line of nix.conf; leave out"));
}

#[test]
fn doctor_checks_a_dispatcher() {
    let script =
        "doctor() { buildgovernor doctor --machines machines --directory out || echo status $?; }
        doctor; echo big >machines; serve; doctor";
    let stdout = on_farm("big;dead", script).stdout;
    let (before, after) = stdout.split_once("status 1\n").unwrap();
    assert!(
        before.contains("`fleet serve` is not running") && before.contains("dead: ssh: connect")
    );
    assert!(after.contains("big: accepting") && !after.contains("status"));
}

#[test]
fn builders_learn_from_each_other_once_and_nothing_impossible() {
    let script = r#"names() { on $1 history --json | sed -n 's/^      "name": "\(.*\)",/\1/p' | sort | xargs; }
        knows() { [ "$(names $1)" = "$2" ]; }
        on big run --name first-1 -- true; eventually knows big first-1
        as() { on big history --export | sed "s/first/$1/g; s/\"client\"/\"nix\"/; s/\"peak_bytes\":[0-9]*/\"peak_bytes\":$2/"; }
        as one 18446744073709551615 >one.json; as two 7 >two.json
        on big history --import one.json; serve; eventually knows small one-1
        kill $(cat serve.pid); wait $(cat serve.pid); rm -r out; serve
        on small history --import two.json; eventually knows big 'first-1 one-1 two-1'
        names small; on small history --json | grep -e '"peak_bytes": 2' -e '"learned_from": "b' | xargs"#;
    let stdout = on_farm("big;small", script).stdout;
    assert!(stdout.ends_with("one-1 two-1\npeak_bytes: 281474976710656, learned_from: big,\n"));
}
