//! Mounting a grant's directory and devices into its sandboxes.

use std::io;
use std::path::Path;

use governor::Source;
use governor::device::Access;

use super::{Build, Site};
use crate::gate::{DEVICES, SANDBOX_PATH};
use crate::host::Process;
use crate::sandbox::{Bind, change_mounts};

pub(super) const SANDBOX_CONTROL_DIRECTORY: &str = "/dev/buildgovernor-control";

impl Build {
    pub(super) fn mount(&mut self, site: &mut Site, access: &Access) {
        let (directory, control) = (site.gate.path_of(self.id()), site.paths.control_directory());
        self.change_mounts(site, |source, _| binds(source, &directory, &control, access));
    }

    /// Takes away what a build has from a gate that is gone, so that it is mounted anew.
    pub(super) fn unmount_dead_gate(&mut self, site: &mut Site) {
        let gate = site.paths.gate();
        self.change_mounts(site, |_, mounted| {
            mounted.iter().filter(|bind| !bind.source.starts_with(&gate)).cloned().collect()
        });
    }

    pub(super) fn has_no_mounts(&self) -> bool {
        self.fittings.mounts.values().all(Vec::is_empty)
    }

    /// A mount that fails is explained and the build goes on, since it may never need that path.
    fn change_mounts(&mut self, site: &mut Site, wanted: impl Fn(Source, &[Bind]) -> Vec<Bind>) {
        let (origin, sharers) = (&self.record.origin, &self.record.sharers);
        let own = origin.process.map(|process| (process, origin.source));
        let mut earlier = std::mem::take(&mut self.fittings.mounts);
        let mut failures: Vec<String> = Vec::new();
        for (identity, source) in
            own.into_iter().chain(sharers.iter().map(|it| (it.process, it.source)))
        {
            let mut mounted = earlier.remove(&identity).unwrap_or_default();
            let wanted = wanted(source, &mounted);
            if let Some(process) = (wanted != mounted).then(|| Process::find(identity)).flatten() {
                failures
                    .extend(change(&process, &mut mounted, wanted).filter(|_| process.is_alive()));
            }
            self.fittings.mounts.insert(identity, mounted);
        }
        if !failures.is_empty() && site.gate.is_answering() {
            failures.into_iter().for_each(|line| self.report_notice(line));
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
        let name = node.path.file_name().unwrap_or_default();
        writable(&directory.join(DEVICES).join(&node.feature).join(name), &node.path)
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
    // This target has a mount already: Nix has bound the doorbell there, or an earlier gate its
    // directory.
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
