//! A grant's directory: what the gate shows of it, and its place in sandboxes.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use governor::device::Access;
use governor::{Confinement, Entrance, ProcessIdentity};

use super::mounts::SANDBOX_CONTROL_DIRECTORY;
use super::{Build, Site};
use crate::format::Stores;
use crate::gate::{self, Directory};

/// What the present gate has been told of a build, and has told of it.
#[derive(Default)]
pub(super) struct Shown {
    directory: Option<Directory>,
    /// What was mounted, and for which sharers.
    mounted: Option<(Access, Vec<ProcessIdentity>)>,
    entrances: BTreeMap<String, (u64, Entrance)>,
    pub proxy_handles: BTreeMap<String, u64>,
}

impl Build {
    /// Publishes and mounts the build's directory. Returns false if the gate has died, and then all
    /// of this is done again for the next gate.
    pub(super) fn show(&mut self, site: &mut Site, wanted: &Confinement) -> Result<bool> {
        let directory = self.directory(site, wanted)?;
        let sharers = self.record.sharers.iter().map(|sharer| sharer.process).collect();
        let mounted = Some((wanted.access.clone(), sharers));
        if self.shown.directory.as_ref() != Some(&directory) || self.shown.mounted != mounted {
            let published = site.gate.publish(directory.clone(), self.record.origin.uid);
            published.context("cannot make its directory")?;
            self.mount(site, &wanted.access);
            let opened = self.open_jobserver(site).context("cannot make its jobserver");
            if !site.gate.is_answering() {
                return Ok(false);
            }
            opened?;
            (self.shown.directory, self.shown.mounted) = (Some(directory), mounted);
        }
        for (group, answer @ (visit, entrance)) in &wanted.entrances {
            if self.shown.entrances.get(group) != Some(answer) {
                let entrance = match entrance {
                    Entrance::Inside => gate::Entrance::Inside,
                    Entrance::MustWait => gate::Entrance::MustWait,
                    Entrance::Barred => gate::Entrance::Barred,
                };
                site.gate.tell_entrance(self.id(), group, *visit, entrance);
            }
        }
        self.shown.entrances.clone_from(&wanted.entrances);
        Ok(true)
    }

    fn directory(&self, site: &Site, wanted: &Confinement) -> Result<Directory> {
        let socket = match self.record.origin.source.is_sandbox() {
            true => Path::new(SANDBOX_CONTROL_DIRECTORY).join("socket"),
            false => site.paths.build_control(),
        };
        // The token is only in the grant file, since anyone may read the D-Bus objects.
        let token = self.fittings.control_token.clone().context("cannot make its token")?;
        let mut grant_file = wanted.grant_file.clone();
        grant_file.environment.insert("BUILDSOCKET".to_owned(), socket.display().to_string());
        grant_file.environment.insert("BUILDTOKEN".to_owned(), token);
        let needs = self.record.ticket.iter().map(|ticket| &ticket.needs);
        Ok(Directory {
            id: self.id(),
            grant_file: serde_json::to_string(&grant_file)? + "\n",
            nodes: Stores::of(wanted.access.nodes.clone()),
            groups: needs.flat_map(|needs| needs.groups.keys().cloned()).collect(),
        })
    }
}
