//! Builds that share a name, and are not the same work.

use super::*;
use crate::history::{Entry, Outcome, Recent, Role, Sample, estimate_memory};
use crate::{Declaration, Origin};

fn arrive(world: &mut World, name: &str, declaration: Declaration) -> Id {
    world.sandbox(Origin { name: name.to_owned(), ..Origin::default() }, declaration)
}

#[test]
fn a_rule_sizes_a_package_and_not_the_small_builds_around_it() {
    let rule = |name: &str, mem: u64| format!("[[rule]]\nname = '{name}'\nneeds = 'mem:{mem}'\n");
    let rules = [rule("chromium-*", 24), rule("*-deps-*", 2), rule("llvm-*.tar.xz", 3)].concat();
    for (name, role, gib) in [
        ("chromium-120", Role::Main, Some(24)),
        ("chromium-unwrapped-120", Role::Main, Some(24)),
        ("chromium-120", Role::Graft, None),
        ("chromium-120", Role::Wrapper, None),
        ("chromium-120.tar.xz", Role::Main, None),
        ("chromium-120-checkout", Role::Main, None),
        ("chromium-120-npm-deps", Role::Source, None),
        ("maven-deps-1.0", Role::Source, Some(2)),
        ("llvm-19.tar.xz", Role::Source, Some(3)),
    ] {
        let mut world = World::configured("cpu:4 mem:32", &rules);
        let id = arrive(&mut world, name, Declaration { role, ..Declaration::default() });
        let needs = &world.targets[&id].record.ticket.as_ref().unwrap().needs;
        assert_eq!(needs.base.amount(MEM), gib.map(|it| it * GIB), "{name} as {role:?}");
    }
}

#[test]
fn a_graft_neither_learns_from_its_package_nor_teaches_it() {
    let mut world = World::new("cpu:4 mem:32");
    world.learn("chromium", Sample { peak_bytes: 24 * GIB, ..Sample::default() });
    let graft = Declaration { role: Role::Graft, ..Declaration::default() };
    let grafts = [(); 3].map(|()| arrive(&mut world, "chromium-120", graft.clone()));
    assert_eq!(world.runnable(), grafts);
    world.end(grafts[0], Outcome::Succeeded);
    assert_eq!(world.finished[0].package, "chromium (graft)");
}

#[test]
fn each_variant_has_its_own_size_and_a_new_one_begins_as_the_last() {
    let mut world = World::new("cpu:4 mem:32");
    for (ended_ms, variant, gib) in [(1, 9, 8), (2, 5, 16)] {
        let (peak_bytes, outcome) = (gib * GIB, Outcome::Succeeded);
        let sample = Sample { peak_bytes, outcome, cores: 4, ..Sample::default() };
        let (package, source) = ("torch".into(), "nix".into());
        world.history.add(&Entry {
            package,
            source,
            variant,
            ended_ms,
            sample,
            ..Entry::default()
        });
    }
    world.step(vec![Input::HistoryLoaded(world.history.clone())]);
    let estimates = [9, 5, 7].map(|variant| {
        let id = arrive(&mut world, "torch-2", Declaration { variant, ..Declaration::default() });
        world.targets[&id].record.ticket.as_ref().unwrap().estimate.get(MEM) / GIB
    });
    assert_eq!(estimates, [9, 18, 18]);
}

#[test]
fn one_small_build_of_a_new_variant_does_not_undo_a_packages_history() {
    let mut history = Recent::default();
    let built = |variant, peak_bytes, outcome| Entry {
        package: "chromium".into(),
        variant,
        ended_ms: variant.into(),
        sample: Sample { peak_bytes, outcome, ..Sample::default() },
        ..Entry::default()
    };
    [0, 0].into_iter().for_each(|it| history.add(&built(it, 24 * GIB, Outcome::Succeeded)));
    history.add(&built(1, 400 * MIB, Outcome::Failed));
    history.add(&built(2, MIB, Outcome::Succeeded));
    for variant in [1, 3] {
        let key = built(variant, 0, Outcome::Ended).key().unwrap();
        assert_eq!(estimate_memory(history.samples(&key), 1), Some(27 * GIB));
    }
}

/// What looks like a wrapper may be a test.
#[test]
fn a_wrapper_keeps_a_rules_devices_and_all_of_a_rule_with_its_whole_name() {
    for (pattern, needs) in [("test-*", "gpu:1"), ("test-1", "gpu:1,mem:2")] {
        let rule = format!("[[rule]]\nname = '{pattern}'\nneeds = 'gpu:1 mem:2'");
        let mut world = World::configured("cpu:4 mem:32 gpu:1", &rule);
        let id = arrive(
            &mut world,
            "test-1",
            Declaration { role: Role::Wrapper, ..Declaration::default() },
        );
        assert_eq!(world.targets[&id].record.ticket.as_ref().unwrap().needs.to_string(), needs);
    }
}
