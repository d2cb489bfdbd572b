//! Builders in each dispatcher's file format. The comments give the quirks that shape each format.

use governor::feature::{GIB, MEM};
use governor::text::join;

use super::address::Address;
use super::{Builder, Machine, own_system};
use crate::daemon::{Daemon, GUIX, NIX};

/// The memory that a Hydra step is assumed to take. nixos/hydra.nix has the same figure.
const BYTES_PER_STEP: u64 = 2 * GIB;

/// What a description says of a builder's room.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Room {
    /// All of it, for a file that nobody keeps current.
    Total,
    Present,
}

impl Room {
    /// For work that goes through this `daemon`, if any.
    pub fn jobs(self, builder: &Builder, daemon: Option<&Daemon>) -> u32 {
        match self {
            _ if self == Room::Total || builder.address.is_none() => builder.most_jobs(),
            _ if daemon.is_some_and(|daemon| builder.view_for(daemon).is_err()) => 0,
            _ => builder.jobs(),
        }
    }
}

/// Nix's hook reads its machines once and then postpones for as long as it takes, so max jobs must
/// not vary. Nix before 2.20 takes only a whole speed.
pub fn nix_machine(builder: &Builder) -> String {
    let speed = builder.machine.speed.unwrap_or(builder.speed().round().max(1.0));
    machine_line(builder, Room::Total, speed)
}

/// Hydra aborts a step whose feature no machine lists, so only max jobs varies.
pub fn hydra_machine(builder: &Builder, room: Room) -> String {
    machine_line(builder, room, builder.speed())
}

/// `hydra-builder` tells its runner these once, and cannot refuse a step. By default the runner only
/// counts steps, so it is promised no more than can usually run.
pub fn hydra_builder_settings(builder: &Builder, most_memory_pressure: Option<f64>) -> String {
    let by_memory = builder.menu.offer.amount(MEM).map_or(u64::MAX, |bytes| bytes / BYTES_PER_STEP);
    let jobs = u64::from(builder.most_jobs()).min(by_memory).max(1) as i64;
    let settings: [(&str, toml::Value); 5] = [
        ("maxJobs", jobs.into()),
        ("speedFactor", builder.speed().into()),
        ("memPsiThreshold", (most_memory_pressure.unwrap_or(1.0) * 100.0).round().into()),
        ("systems", systems(builder).into()),
        ("supportedFeatures", builder.menu.spellings().into()),
    ];
    settings.map(|(key, value)| format!("{key} = {value}\n")).concat()
}

/// Hydra has no default for the systems, max jobs or speed.
fn machine_line(builder: &Builder, room: Room, speed: f64) -> String {
    let machine = Machine {
        systems: systems(builder),
        max_jobs: Some(room.jobs(builder, Some(&NIX))),
        speed: Some(speed),
        supported: builder.menu.spellings(),
        ..builder.machine.clone()
    };
    format!("{machine}\n")
}

fn systems(builder: &Builder) -> Vec<String> {
    let listed = Some(builder.machine.systems.clone()).filter(|systems| !systems.is_empty());
    listed.unwrap_or_else(|| vec![own_system()])
}

/// Guix builds locally when no record matches, and postpones when one matches that has no slot. So
/// one record has all the features and no slot, and another the slots and what is free.
pub fn guix_records(builder: &Builder, room: Room) -> String {
    let address = builder.address.as_ref().filter(|_| builder.machine.mandatory.is_empty());
    let Some(address @ Address { host_key: Some(host_key), .. }) = address else {
        let why = "Guix needs its host key, and has no mandatory features";
        return format!(" ;; {} is left out: {why}.\n", builder.machine.uri);
    };
    let threshold = builder.view.as_ref().map_or(Some(0.8), |view| view.overload_threshold);
    let threshold = threshold.map_or("#f".to_owned(), |it| format!("{it:?}"));
    let record = |jobs: u32, speed: f64, features: Vec<String>| {
        // A colon in a feature aborts the build.
        let features = features.iter().filter(|word| !word.contains(':'));
        let fields: [Option<String>; 10] = [
            Some(format!("name {}", quote(&address.host))),
            address.port.map(|port| format!("port {port}")),
            Some(format!("user {}", quote(address.user.as_deref().unwrap_or("root")))),
            address.key.as_deref().map(|key| format!("private-key {}", quote(key))),
            Some(format!("host-key {}", quote(host_key))),
            Some(format!("systems '({})", join(systems(builder).iter().map(|it| quote(it)), " "))),
            Some(format!("overload-threshold {threshold}")),
            Some(format!("parallel-builds {jobs}")),
            Some(format!("speed {speed:.3}")),
            Some(format!("features '({})", join(features.map(|word| quote(word)), " "))),
        ];
        format!(" (build-machine\n  ({}))\n", join(fields.into_iter().flatten(), ")\n  ("))
    };
    let all = builder.menu.spellings();
    match (room, &builder.view, room.jobs(builder, Some(&GUIX))) {
        (Room::Total, _, jobs) => record(jobs, builder.speed(), all),
        (_, Err(_), _) | (_, _, 0) => record(0, builder.speed(), all),
        (_, Ok(view), jobs) => {
            let mut free = builder.menu.clone();
            let groups = std::mem::take(&mut free.groups);
            for (name, total) in builder.menu.offer.counted().iter() {
                free.offer.set(name, Some(total.min(view.remaining.stated(name).unwrap_or(total))));
            }
            // What a group needs is taken later, so it need not be free now.
            let is_group = |(prefix, _): (&str, &str)| groups.iter().any(|group| group == prefix);
            let grouped = all.iter().filter(|word| word.split_once('.').is_some_and(is_group));
            let features = free.spellings().into_iter().chain(grouped.cloned()).collect();
            record(0, builder.speed(), all) + &record(jobs, builder.score(), features)
        }
    }
}

pub fn guix_machines(records: &str) -> String {
    format!("(list\n{records})\n")
}

fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

/// Nothing for a full host, since a limit of 0 spoils the whole list.
pub fn distcc_host(builder: &Builder, room: Room) -> Option<String> {
    let (host, jobs) = (&builder.address.as_ref()?.host, room.jobs(builder, None));
    let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
    (jobs > 0).then(|| format!("{host}/{jobs}\n"))
}

/// distcc prefers the earlier hosts, and complains of an empty list.
pub fn distcc_hosts(mut hosts: Vec<(String, f64)>) -> String {
    hosts.sort_by(|(_, left), (_, right)| right.total_cmp(left));
    if hosts.is_empty() { "localhost\n".to_owned() } else { join(hosts.iter().map(|it| &it.0), "") }
}

#[cfg(test)]
mod tests {
    use super::*;

    const OFFER: &str = "cpu:4 mem:4 gpu:1";

    #[test]
    fn only_hydras_max_jobs_follows_capacity() {
        let mut dead = Builder::of("a x", OFFER, "");
        dead.view = Err("silent".to_owned());
        let builders = [
            Builder::of("a x", OFFER, ""),
            Builder::of("a x", OFFER, "mem:3 gpu:1"),
            Builder::of("a x", OFFER, "cpu:4"),
            Builder::of("a x", OFFER, "").with(|view| view.accepting = false),
            Builder::of("a x", OFFER, "").with(|view| view.stopped_daemons.push(NIX.name.into())),
            Builder::of("a x", OFFER, "").with(|view| view.stopped_daemons.push(GUIX.name.into())),
            dead,
        ];
        let total = nix_machine(&builders[0]);
        for (builder, jobs) in builders.iter().zip([4, 2, 0, 0, 0, 4, 0]) {
            assert_eq!(nix_machine(builder), total);
            let expected = total.replace("a x - 4 1 ", &format!("a x - {jobs} 1 "));
            assert_eq!(hydra_machine(builder, Room::Present), expected);
        }
    }

    #[test]
    fn guix_is_offered_what_is_free_and_told_of_the_rest() {
        let builder = Builder::of(r#"me@a:22 x /k\"ey - - - - YSBi"#, OFFER, "mem:3 gpu:1");
        let text = guix_records(&builder, Room::Present);
        let [_, total, free] = text.split("(build-machine").collect::<Vec<_>>()[..] else {
            panic!()
        };
        assert!(total.contains("(parallel-builds 0)") && total.contains(r#""mem=4""#));
        assert!(free.contains(r#""mem=1""#) && free.contains(r#""test.gpu=1""#));
        assert!(!free.contains(r#""mem=2""#) && !free.contains(r#""gpu=1""#));
        assert!(free.contains(r#"(private-key "/k\\\"ey")"#) && !text.contains(':'));
    }

    #[test]
    fn distcc_gets_no_zero_and_no_empty_list() {
        assert_eq!(distcc_host(&Builder::of("a", OFFER, "mem:4"), Room::Present), None);
        assert_eq!(
            distcc_host(&Builder::of("[::1]", OFFER, ""), Room::Present).unwrap(),
            "[::1]/4\n"
        );
        assert_eq!(distcc_hosts(vec![("a/1\n".into(), 1.0), ("b/1\n".into(), 2.0)]), "b/1\na/1\n");
        assert_eq!(distcc_hosts(Vec::new()), "localhost\n");
    }
}
