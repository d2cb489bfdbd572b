//! What a device's paths need from a store. /run/opengl-driver has only links, and what they lead to
//! has libraries of its own.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::daemon::{answer_of, program};
use crate::host;

/// Each store, with the command that lists a closure in it.
const STORES: [(&str, &str, [&str; 2]); 2] = [
    ("/nix/store", "nix-store", ["--query", "--requisites"]),
    ("/gnu/store", "guix", ["gc", "--requisites"]),
];
/// How many entries are looked at beneath one path, which may be a large tree with no link into a
/// store.
const MOST_ENTRIES: usize = 20_000;

pub(super) fn closure_of<'a>(paths: impl Iterator<Item = &'a Path>) -> Result<BTreeSet<PathBuf>> {
    let items: BTreeSet<PathBuf> = paths.flat_map(items_reached_from).collect();
    let mut closure: BTreeSet<PathBuf> = BTreeSet::new();
    for (store, name, arguments) in STORES {
        let own = Vec::from_iter(items.iter().filter(|item| item.starts_with(store)));
        if !own.is_empty() {
            let program = program(name).with_context(|| format!("there is no `{name}` to ask"))?;
            let listed = answer_of(Command::new(program).args(arguments).args(own))?;
            closure.extend(listed.lines().map(PathBuf::from));
        }
    }
    Ok(closure)
}

fn items_reached_from(top: &Path) -> BTreeSet<PathBuf> {
    let (mut items, mut unvisited) = (BTreeSet::new(), vec![top.to_owned()]);
    for _ in 0..MOST_ENTRIES {
        let Some(path) = unvisited.pop() else { break };
        let reached = [path.read_link(), path.canonicalize()].into_iter().flatten();
        let found = Vec::from_iter(reached.filter_map(|it| store_item(&it)));
        // We do not descend into a store item, whose closure the store lists, or into sysfs, which
        // links only to itself.
        if found.is_empty() && (path == top || !path.is_symlink()) && !path.starts_with("/sys") {
            unvisited.extend(host::entries(&path));
        }
        items.extend(found);
    }
    items
}

fn store_item(path: &Path) -> Option<PathBuf> {
    let is_store = |it: &Path| STORES.iter().any(|(store, ..)| it == Path::new(store));
    path.ancestors().find(|it| it.parent().is_some_and(is_store)).map(Path::to_owned)
}
