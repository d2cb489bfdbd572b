//! Mounting a grant's directory and devices into its sandboxes.

use std::io;
use std::path::Path;

use governor::scheduler::Id;

use super::{Agent, Source};
use crate::device::Access;
use crate::gate::{DEVICES, SANDBOX_PATH};
use crate::host::Process;
use crate::sandbox::{Bind, change_mounts};

pub(super) const SANDBOX_CONTROL_DIRECTORY: &str = "/dev/buildgovernor-control";

impl Agent {
    pub(super) fn furnish(&mut self, id: Id, access: &Access) {
        let directory = self.site.gate.path_of(id);
        let control = self.settings.paths.control_directory();
        self.mount(id, |source, _| binds(source, &directory, &control, access));
    }

    /// Takes away what a build has from a gate that is gone, so that `furnish` mounts it anew.
    pub(super) fn unmount_dead_gate(&mut self, id: Id) {
        let gate = self.settings.paths.gate();
        self.mount(id, |_, mounted| {
            mounted.iter().filter(|bind| !bind.source.starts_with(&gate)).cloned().collect()
        });
    }

    /// A mount that fails is explained and the build goes on, since it may never need that path.
    fn mount(&mut self, id: Id, wanted: impl Fn(Source, &[Bind]) -> Vec<Bind>) {
        let Some(build) = self.builds.get_mut(&id) else { return };
        let record = &mut build.record;
        let own = record.process.map(|process| (process, record.source, &mut record.mounts));
        let sharers = record.sharers.iter_mut().map(|it| (it.process, it.source, &mut it.mounts));
        let (mut has_changed, mut failures): (bool, Vec<String>) = (false, Vec::new());
        for (identity, source, mounted) in own.into_iter().chain(sharers) {
            let wanted = wanted(source, mounted);
            if let Some(process) = (wanted != *mounted).then(|| Process::find(identity)).flatten() {
                has_changed = true;
                failures.extend(change(&process, mounted, wanted).filter(|_| process.is_alive()));
            }
        }
        if has_changed {
            self.save(id);
        }
        if !failures.is_empty() && self.site.gate.is_answering() {
            failures.into_iter().for_each(|line| self.say(id, line));
        }
    }
}

fn binds(source: Source, directory: &Path, control: &Path, access: &Access) -> Vec<Bind> {
    if !source.is_sandbox() {
        return Vec::new();
    }
    let writable = |source: &Path, target: &Path| Bind {
        source: source.to_owned(),
        target: target.to_owned(),
        read_only: false,
    };
    let read_only =
        |source: &Path, target: &Path| Bind { read_only: true, ..writable(source, target) };
    let mut binds: Vec<Bind> = vec![
        writable(directory, Path::new(SANDBOX_PATH)),
        read_only(control, Path::new(SANDBOX_CONTROL_DIRECTORY)),
    ];
    // Guix rang through /dev/full. With the real one back, it does not depend on the gate.
    let full = Path::new("/dev/full");
    binds.extend((source == Source::Guix).then(|| writable(full, full)));
    binds.extend(access.nodes.iter().map(|node| {
        writable(&directory.join(DEVICES).join(&node.feature).join(node.name()), &node.path)
    }));
    binds.extend(access.paths.iter().map(|path| read_only(&path.source, &path.target)));
    binds
}

/// Makes `mounted` what is `wanted`, as far as it can, and returns a line for each failure.
fn change(
    process: &Process,
    mounted: &mut Vec<Bind>,
    mut wanted: Vec<Bind>,
) -> impl Iterator<Item = String> + use<> {
    let add: Vec<&Bind> = wanted.iter().filter(|bind| !mounted.contains(bind)).collect();
    let unwanted = mounted.iter().rev().filter(|bind| !wanted.contains(bind));
    // Nix has bound the doorbell there, or an earlier gate its directory.
    let covered = add.iter().copied().filter(|bind| bind.target == Path::new(SANDBOX_PATH));
    let remove: Vec<&Path> = unwanted.chain(covered).map(|bind| bind.target.as_path()).collect();
    let outcomes = change_mounts(process, &remove, &add)
        .unwrap_or_else(|error| add.iter().map(|_| Err(error.kind().into())).collect());
    let failures: Vec<(Bind, io::Error)> = add
        .into_iter()
        .zip(outcomes)
        .filter_map(|(bind, outcome)| Some((bind.clone(), outcome.err()?)))
        .collect();
    wanted.retain(|bind| failures.iter().all(|(failed, _)| failed != bind));
    *mounted = wanted;
    failures.into_iter().map(|(bind, error)| {
        format!("{} is not available to this build: {error}", bind.target.display())
    })
}
