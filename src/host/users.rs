//! The user database. It may be a directory service, so any of this can block.

use governor::Input;
use governor::config::{Account, Config};
use tracing::warn;

/// As the kernel or the bus reports them.
#[derive(Clone, Debug)]
pub struct Credentials {
    pub uid: u32,
    pub groups: Vec<u32>,
}

impl Credentials {
    /// Root, or whoever runs an agent that is not root's. This needs no database.
    pub fn is_operator(&self) -> bool {
        self.uid == 0 || self.uid == rustix::process::geteuid().as_raw()
    }

    pub fn is_acquirer(&self, config: &Config) -> bool {
        let group = nix::unistd::Group::from_name(&config.acquire_group).ok().flatten();
        group.is_some_and(|group| self.groups.contains(&group.gid.as_raw()))
            || uids_of(&config.acquire_users).contains(&self.uid)
    }
}

/// Of those users that exist.
pub fn uids_of(names: &[String]) -> Vec<u32> {
    let users = names.iter().filter_map(|name| nix::unistd::User::from_name(name).ok()?);
    users.map(|user| user.uid.as_raw()).collect()
}

pub fn user_name(uid: u32) -> Option<String> {
    Some(nix::unistd::User::from_uid(uid.into()).ok()??.name)
}

/// By the user database. None for a user that it does not have.
pub fn groups_of(uid: u32) -> Vec<u32> {
    let look_up = || {
        let user = nix::unistd::User::from_uid(uid.into()).ok()??;
        nix::unistd::getgrouplist(&std::ffi::CString::new(user.name).ok()?, user.gid).ok()
    };
    look_up().into_iter().flatten().map(|group| group.as_raw()).collect()
}

/// Tells the governor whose allowances are that user's. If the database fails, what it knew stands.
pub fn identify(uid: u32, config: &Config) -> Option<Input> {
    let account = (!config.allowances.is_empty()).then(|| account_of(uid))?;
    let account = account.inspect_err(|error| warn!("cannot look up user {uid}: {error}"));
    Some(Input::Identified(uid, account.ok()?))
}

pub fn has_group(name: &str) -> bool {
    matches!(nix::unistd::Group::from_name(name), Ok(Some(_)))
}

fn account_of(uid: u32) -> nix::Result<Account> {
    let name = nix::unistd::User::from_uid(uid.into())?.map(|user| user.name);
    let groups = groups_of(uid).into_iter().map(|gid| nix::unistd::Group::from_gid(gid.into()));
    let names = groups.filter_map(|group| group.map(|it| Some(it?.name)).transpose());
    Ok(Account { name, groups: names.collect::<nix::Result<_>>()? })
}
