//! The D-Bus interface, on the system bus and on the agent's own socket.

use std::os::fd::AsFd;

use rustix::process::{PidfdFlags, pidfd_open};
use zbus::zvariant::Value;

use test_kit::Guest::Old;
use test_kit::Via::{Nix, Run};
use test_kit::agent::{self, USUAL_OFFER};
use test_kit::bus::Transport::{self, Socket, System};
use test_kit::bus::{Bus, GOVERNOR, ROOT};
use test_kit::{Build, MIB, Status, assert_contains, attempt, cases, cgroups, sh, wait_until};

cases![
    remaining_falls_and_comes_back,
    fits_says_now_later_or_never,
    lease_counts_until_it_is_closed(System, Socket),
    pidfd_is_confined_until_it_exits(System).also(Old),
    pidfd_is_confined_until_it_exits(Socket),
    acquire_names_its_errors,
    keyed_reservation_is_renewed_and_not_doubled,
    reservation_is_claimed_or_expires,
    grants_are_listed_by_the_object_manager,
    reservations_hold_while_another_build_grows,
];

fn remaining_falls_and_comes_back() {
    agent::offer(USUAL_OFFER);
    let bus = Bus::connect(System);
    let mut changes = bus.watch();
    assert_eq!(remaining_by_busctl(), 512 * MIB);
    let build = Nix.running("watched", "mem:384M");
    changes.wait_for_remaining("mem", 128 * MIB);
    assert_eq!(remaining_by_busctl(), 128 * MIB);
    build.finish();
    changes.wait_for_remaining("mem", 512 * MIB);
    assert_eq!(remaining_by_busctl(), 512 * MIB);
}

fn remaining_by_busctl() -> u64 {
    let reply =
        sh(&format!("busctl --json=short get-property {GOVERNOR} {ROOT} {GOVERNOR} Remaining"));
    let reply: serde_json::Value = serde_json::from_str(&reply).unwrap();
    reply["data"]["mem"].as_u64().unwrap()
}

fn fits_says_now_later_or_never() {
    agent::offer(USUAL_OFFER);
    let holder = Run.running("holder", "mem:256M");
    let bus = Bus::connect(System);
    for (need, expected) in [("mem:256M", "now"), ("mem:512M", "later"), ("mem:4", "never")] {
        let reply = bus.call(ROOT, GOVERNOR, "Fits", &(vec![need],)).unwrap();
        let (verdict, reason): (String, String) = reply.body().deserialize().unwrap();
        assert_eq!(verdict, expected, "{need}: {reason}");
    }
    holder.finish();
}

fn lease_counts_until_it_is_closed(transport: Transport) {
    agent::offer(USUAL_OFFER);
    let bus = Bus::connect(transport);
    let first = bus.acquire(&["mem:512M"], &[("name", "first".into())]).unwrap();
    let second = bus.acquire(&["mem:256M"], &[]).unwrap();
    assert_eq!(bus.state(&first), "granted");
    assert_eq!(bus.state(&second), "waiting");
    assert_eq!(agent::status().grant("first").held["mem"], 512 * MIB);

    drop(first);
    wait_until("the second is granted", || bus.state(&second) == "granted");
    // It is the lease that holds the grant, and not the connection.
    drop(bus);
    assert_eq!(agent::status().remaining["mem"], 256 * MIB);
    drop(second);
    agent::wait_for("everything is returned", Status::is_idle);
}

fn pidfd_is_confined_until_it_exits(transport: Transport) {
    agent::offer(USUAL_OFFER);
    let mut process = Build::under("adopted", "env");
    let pidfd = pidfd_open(process.pid(), PidfdFlags::empty()).unwrap();
    let bus = Bus::connect(transport);
    let options = [("pidfd", Value::Fd(pidfd.as_fd().into()))];
    let grant = bus.acquire(&["mem:384M", "cpu:1"], &options).unwrap();
    wait_until("it is granted", || bus.state(&grant) == "granted");
    assert_eq!(cgroups::memory_limit(process.pid()), Some(384 * MIB));
    assert_eq!(process.sh("nproc"), "1");

    drop((grant, bus));
    let next = Run.waiting("next", "mem:256M");
    process.finish();
    next.finish();
}

fn acquire_names_its_errors() {
    agent::offer(USUAL_OFFER);
    let bus = Bus::connect(System);
    let _everything = bus.acquire(&["mem:512M"], &[]).unwrap();
    for (need, name) in [
        ("mem:4", "org.buildgovernor.Governor1.Error.NeverFits"),
        ("mem:64M", "org.buildgovernor.Governor1.Error.Busy"),
        ("mem:lots", "org.freedesktop.DBus.Error.InvalidArgs"),
    ] {
        let error = bus.acquire(&[need], &[("wait", false.into())]).unwrap_err();
        assert_contains(&error.to_string(), name);
    }
}

fn reservation_is_claimed_or_expires() {
    agent::offer(USUAL_OFFER);
    let reserve = |milliseconds: u32| {
        attempt(&format!(
            "busctl call {GOVERNOR} {ROOT} {GOVERNOR} Reserve 'asua{{sv}}' 1 mem:512M {milliseconds} 0"
        ))
    };
    let reply = reserve(60_000).succeeded().stdout;
    reserve(60_000).failed().said("no capacity now");
    let earlier = Run.waiting("earlier", "mem:256M");
    let bus = Bus::connect(System);
    let claimed = bus
        .acquire(&["mem:512M"], &[("reservation", reply.split('"').nth(1).unwrap().into())])
        .unwrap();
    assert_eq!(bus.state(&claimed), "granted");
    drop(claimed);
    earlier.finish();

    reserve(500).succeeded();
    agent::wait_for("it expires", Status::is_idle);
}

fn keyed_reservation_is_renewed_and_not_doubled() {
    agent::offer(USUAL_OFFER);
    let call =
        |arguments: &str| attempt(&format!("busctl call {GOVERNOR} {ROOT} {GOVERNOR} {arguments}"));
    let reserve = |needs: &str| call(&format!("Reserve 'asua{{sv}}' 1 {needs} 60000 1 key s job"));
    let token = reserve("mem:512M").succeeded().stdout;
    assert_eq!(reserve("mem:512M").succeeded().stdout, token);
    reserve("mem:64M").failed().said("use a key for each job");

    let token = token.split('"').nth(1).unwrap();
    call(&format!("Renew su {token} 60000")).succeeded().said("true");
    assert_eq!(agent::status().grants.len(), 1);
    call(&format!("Renew su {token} 0")).succeeded().said("false");
    assert!(agent::status().is_idle());
}

fn grants_are_listed_by_the_object_manager() {
    agent::offer(USUAL_OFFER);
    let build = Nix.running("listed", "mem:64M");
    let path = format!("{ROOT}/grants/{}", agent::status().grant("listed").id);
    let objects = sh(&format!(
        "busctl call {GOVERNOR} {ROOT} org.freedesktop.DBus.ObjectManager GetManagedObjects"
    ));
    assert_contains(&objects, &format!("\"{path}\""));
    assert_contains(&objects, "\"Name\" s \"listed\"");
    assert_contains(&sh(&format!("busctl tree {GOVERNOR}")), &path);
    build.finish();
}

fn reservations_hold_while_another_build_grows() {
    agent::offer("cpu:2 mem:1");
    let mut growing = Run.running("growing", "");
    let call =
        |arguments: &str| sh(&format!("busctl call {GOVERNOR} {ROOT} {GOVERNOR} {arguments}"));
    let [first, second] = [(); 2].map(|()| {
        let reply = call("Reserve 'asua{sv}' 1 mem:256M 300000 0");
        reply.split('"').nth(1).unwrap().to_owned()
    });
    // With its margin, this is more than the reservations leave.
    let holder = growing.sh("probe hold 470");
    agent::wait_for("its use is charged", |status| status.remaining["mem"] == 0);

    let claim = |name: &str, options: &str| {
        let mut build =
            Build::under(name, &format!("buildgovernor run --need mem:256M {options} --"));
        build.wait_until_running();
        build
    };
    let impatient = claim("impatient", &format!("--reservation {first} --no-wait"));
    assert_eq!(call(&format!("Renew su {second} 300000")), "b true");
    claim("patient", &format!("--reservation {second}")).finish();
    impatient.finish();
    growing.sh(&format!("kill {holder}"));
    growing.finish();
}
