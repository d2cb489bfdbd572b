//! How many tokens a build's processes can be holding.
//!
//! A FIFO does not say who took a byte, and a client that is killed returns none. But each token
//! stands for a job, and a job is at least a thread of a process that has the FIFO open, or of one
//! beneath it. What is out beyond that number has been lost.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use super::fifos::FifoIdentity;
use crate::host;

/// A build with more processes or descriptors than these is taken to have lost nothing.
const MOST_MEMBERS: usize = 4096;
pub(super) const MOST_LOOKS: usize = 100_000;

#[derive(Clone, Copy, Debug)]
struct Member {
    parent: u32,
    threads: u64,
}

/// With no `members`, as where there is no cgroup, it looks beneath `first` among all processes.
pub(super) fn most_tokens_held(fifo: FifoIdentity, members: Option<Vec<u32>>, first: u32) -> u64 {
    if members.as_ref().is_some_and(|members| members.len() > MOST_MEMBERS) {
        return u64::MAX;
    }
    let is_confined = members.is_some();
    // A job that has ended holds its token until it is reaped, and a cgroup does not list it.
    let children_of = |pid: &u32| host::read_numbers(format!("/proc/{pid}/task/{pid}/children"));
    let pids: BTreeSet<u32> = match &members {
        Some(listed) => listed.iter().flat_map(children_of).chain(listed.clone()).collect(),
        None => host::numbered_entries("/proc").collect(),
    };
    let read = |pid: u32| {
        let stat = host::stat_of(pid)?;
        let (parent, threads) = (stat.ppid.unsigned_abs(), stat.num_threads.unsigned_abs());
        Some((pid, Member { parent, threads }))
    };
    let members: BTreeMap<u32, Member> = pids.into_iter().filter_map(read).collect();
    let is_top = |pid: u32, member: &Member| {
        if is_confined { !members.contains_key(&member.parent) } else { pid == first }
    };
    let tops = members.iter().filter(|(pid, it)| is_top(**pid, it)).map(|(pid, _)| *pid).collect();
    let looks: Cell<usize> = Cell::new(0);
    let may_be_fifo = |link: fs::DirEntry| {
        looks.replace(looks.get() + 1) > MOST_LOOKS || fifo.is_at(&link.path())
    };
    let has_fifo = |pid: u32| match fs::read_dir(format!("/proc/{pid}/fd")) {
        Ok(links) => links.flatten().any(may_be_fifo),
        Err(error) => error.kind() != std::io::ErrorKind::NotFound,
    };
    jobs_beneath_clients(&members, tops, has_fifo).saturating_sub(1)
}

/// A process that has children is taken to be waiting for them with one of its threads.
fn jobs_beneath_clients(
    members: &BTreeMap<u32, Member>,
    tops: Vec<u32>,
    has_fifo: impl Fn(u32) -> bool,
) -> u64 {
    let mut children: BTreeMap<u32, Vec<u32>> = BTreeMap::new();
    members.iter().for_each(|(pid, member)| children.entry(member.parent).or_default().push(*pid));
    let mut unvisited: Vec<(u32, bool)> = tops.into_iter().map(|pid| (pid, false)).collect();
    let mut jobs: u64 = 0;
    while let Some((pid, is_beneath_client)) = unvisited.pop() {
        let counts = is_beneath_client || has_fifo(pid);
        let own = children.remove(&pid).unwrap_or_default();
        if let Some(member) = members.get(&pid).filter(|_| counts) {
            jobs += member.threads.saturating_sub(u64::from(!own.is_empty()));
        }
        unvisited.extend(own.into_iter().map(|child| (child, counts)));
    }
    jobs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_runs_beneath_a_client_counts() {
        // A shell (1) with a bystander (2) and a make (3), whose jobs are a pipeline (4) and three threads (7).
        let tree = [(1, 0, 1), (2, 1, 9), (3, 1, 1), (4, 3, 1), (5, 4, 1), (6, 4, 1), (7, 3, 3)];
        let members = tree.map(|(pid, parent, threads)| (pid, Member { parent, threads })).into();
        assert_eq!(jobs_beneath_clients(&members, vec![1], |pid| pid == 3), 5);
        assert_eq!(jobs_beneath_clients(&members, vec![1], |_| false), 0);
    }
}
