//! Builds that ask for the bare `kvm`, and make VMs.

use proptest::prelude::*;

use super::*;
use crate::history::{Outcome, Sample};

fn make_vms(world: &mut World, id: Id, count: u64) {
    let reading = world.readings.get_mut(&id).unwrap();
    (reading.vms, reading.most_vms) = (count, count);
    world.idle(seconds(1));
}

#[test]
fn the_bare_word_counts_only_when_the_operator_says_so() {
    for (setting, running) in [("", 4), ("count_vms = true", 2)] {
        let mut world = World::configured("cpu:8 mem:64 kvm:2", setting);
        ["a", "b", "c", "d"].into_iter().for_each(|name| _ = world.nix(name, "kvm"));
        assert_eq!(world.runnable().len(), running);
    }
}

#[test]
fn a_build_that_makes_more_than_was_foreseen_goes_on_and_holds_others_back() {
    let mut world = World::configured("cpu:8 mem:64 kvm:4", "count_vms = true");
    let five = world.nix("five", "kvm");
    make_vms(&mut world, five, 5);
    let next = world.nix("next", "kvm");
    assert_eq!(world.runnable(), [five]);
    world.end(five, Outcome::Succeeded);
    assert_eq!(world.runnable(), [next]);
}

#[test]
fn history_from_before_vms_were_counted_does_not_mean_none() {
    let mut world = World::configured("cpu:8 mem:64 kvm:4", "count_vms = true");
    world.learn("old", Sample::default());
    let id = world.nix("old", "kvm");
    assert_eq!(world.view(id).held.get("kvm"), 1);
}

proptest! {
    #![proptest_config(crate::seeded(64))]

    #[test]
    fn known_builds_stay_within_the_offer_or_run_alone_and_all_end(counts in prop::collection::vec(0..7u64, 1..12), mut choice: usize) {
        let mut world = World::configured("cpu:16 mem:64 kvm:4", "count_vms = true");
        let ids = Vec::from_iter(counts.iter().enumerate().map(|(index, vms)| {
            world.learn(&format!("p{index}"), Sample { vms: *vms, output_bytes: 1, ..Sample::default() });
            world.nix(&format!("p{index}"), "kvm")
        }));
        let count_of = |id: &Id| counts[ids.iter().position(|it| it == id).unwrap()];
        while !world.targets.is_empty() {
            let running = world.runnable();
            running.iter().for_each(|id| make_vms(&mut world, *id, count_of(id)));
            let made = Vec::from_iter(running.iter().map(count_of).filter(|count| *count > 0));
            prop_assert!(!running.is_empty() && (made.iter().sum::<u64>() <= 4 || made.len() == 1));
            world.end(running[choice % running.len()], Outcome::Succeeded);
            choice /= 2;
        }
    }
}
