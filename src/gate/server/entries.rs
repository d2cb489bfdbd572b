//! The tree inside one grant's directory, apart from FUSE.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::gate::protocol::{DeviceNumber, GrantedNode};
use crate::gate::{DEVICES, Directory, GRANT_FILE, GROUPS, JOBS, JOBSERVER};

/// The kernel makes the pipe of `Jobserver`, and FUSE never sees what passes through it.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Entry {
    Top,
    GrantFile,
    Jobs,
    Jobserver,
    Devices,
    Feature(String),
    Node { feature: String, name: String, number: DeviceNumber },
    Proxy { feature: String },
    Groups,
    Group(String),
}

const TOP: [(&str, Entry); 5] = [
    (GRANT_FILE, Entry::GrantFile),
    (JOBS, Entry::Jobs),
    (JOBSERVER, Entry::Jobserver),
    (DEVICES, Entry::Devices),
    (GROUPS, Entry::Groups),
];

#[derive(Debug, Default)]
pub(super) struct Listing {
    pub directory: Directory,
    pub jobs: u64,
    /// Shared by all who have it open.
    grant_file: Arc<str>,
    /// Every entry that was ever shown. Its index is its number, which the kernel remembers.
    numbered: Vec<Entry>,
    shown: Vec<bool>,
}

impl Listing {
    pub fn show(&mut self, directory: Directory) {
        self.grant_file = directory.grant_file.as_str().into();
        self.directory = directory;
        let mut current: Vec<Entry> = vec![Entry::Top];
        let mut visited: usize = 0;
        while let Some(entry) = current.get(visited) {
            current.extend(self.children(entry).into_values());
            visited += 1;
        }
        let new: Vec<Entry> =
            current.iter().filter(|entry| !self.numbered.contains(entry)).cloned().collect();
        self.numbered.extend(new);
        self.shown = self.numbered.iter().map(|entry| current.contains(entry)).collect();
    }

    pub fn entry(&self, number: usize) -> Option<&Entry> {
        self.numbered.get(number)
    }

    pub fn is_shown(&self, number: usize) -> bool {
        self.shown.get(number) == Some(&true)
    }

    pub fn numbered_children(&self, parent: &Entry) -> impl Iterator<Item = (String, usize)> {
        let number = |(name, entry): (String, Entry)| {
            Some((name, self.numbered.iter().position(|known| *known == entry)?))
        };
        self.children(parent).into_iter().filter_map(number)
    }

    /// Of a file that is only read.
    pub fn text(&self, entry: &Entry) -> Arc<str> {
        match entry {
            Entry::Jobs => format!("{}\n", self.jobs).into(),
            _ => self.grant_file.clone(),
        }
    }

    pub fn proxy(&self, feature: &str) -> Option<&GrantedNode> {
        self.directory.nodes.iter().find(|node| node.feature == feature && node.handles.is_some())
    }

    fn children(&self, parent: &Entry) -> BTreeMap<String, Entry> {
        let Directory { nodes, groups, .. } = &self.directory;
        let named = |name: &String, entry: fn(String) -> Entry| (name.clone(), entry(name.clone()));
        match parent {
            Entry::Top => TOP.map(|(name, entry)| (name.to_owned(), entry)).into(),
            Entry::Devices => nodes.iter().map(|it| named(&it.feature, Entry::Feature)).collect(),
            Entry::Feature(feature) => {
                let own = nodes.iter().filter(|node| node.feature == *feature);
                own.map(|node| (node.name(), entry_for(node))).collect()
            }
            Entry::Groups => groups.iter().map(|group| named(group, Entry::Group)).collect(),
            _ => BTreeMap::new(),
        }
    }
}

fn entry_for(node: &GrantedNode) -> Entry {
    let feature = node.feature.clone();
    match node.handles {
        Some(_) => Entry::Proxy { feature },
        None => Entry::Node { feature, name: node.name(), number: node.number },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_never_comes_to_mean_another_node() {
        let with_card = |minor| Directory {
            nodes: vec![GrantedNode {
                feature: "gpu".into(),
                path: "/dev/card".into(),
                number: DeviceNumber { block: false, major: 226, minor },
                handles: None,
            }],
            ..Directory::default()
        };
        let mut listing = Listing::default();
        let mut number_of_card = |minor| {
            listing.show(with_card(minor));
            BTreeMap::from_iter(listing.numbered_children(&Entry::Feature("gpu".into())))["card"]
        };
        let [first, second, first_again] = [128, 129, 128].map(&mut number_of_card);
        assert_eq!(first, first_again);
        assert!(listing.is_shown(first) && !listing.is_shown(second));
        assert_eq!(listing.entry(0), Some(&Entry::Top));
    }
}
