//! The parts of `buildgovernor status --json` that the cases look at.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Debug, Deserialize)]
pub struct Status {
    pub capacity: BTreeMap<String, u64>,
    pub remaining: BTreeMap<String, u64>,
    pub features: Vec<String>,
    pub waiting: usize,
    pub units: Vec<Unit>,
    pub grants: Vec<Grant>,
}

#[derive(Debug, Deserialize)]
pub struct Unit {
    pub state: String,
    pub holder: Option<u64>,
}

#[derive(Debug, Deserialize)]
pub struct Grant {
    pub id: u64,
    pub name: String,
    pub source: String,
    pub state: String,
    pub age_seconds: u64,
    pub held: BTreeMap<String, u64>,
    pub estimated: Vec<String>,
    pub groups: Vec<String>,
    pub handles: BTreeMap<String, u64>,
    pub reason: String,
    pub usage: Option<Usage>,
}

#[derive(Debug, Deserialize)]
pub struct Usage {
    pub memory_bytes: u64,
    /// The release that the upgrade test starts from has none of these three.
    #[serde(default)]
    pub running_jobs: usize,
    #[serde(default)]
    pub held_jobs: usize,
    #[serde(default)]
    pub vms: u64,
}

impl Status {
    pub(crate) fn parse(json: &[u8]) -> Status {
        serde_json::from_slice(json).expect("the status is in its documented form")
    }

    #[track_caller]
    pub fn grant(&self, name: &str) -> &Grant {
        match self.grants.iter().find(|grant| grant.name == name) {
            Some(grant) => grant,
            None => panic!("no grant is called {name}: {self:?}"),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.grants.is_empty() && self.waiting == 0 && self.remaining == self.capacity
    }
}

impl Grant {
    /// Its gate directory, as the host sees it.
    pub fn directory(&self) -> String {
        format!("/run/buildgovernor/gate/grants/{}", self.id)
    }
}
