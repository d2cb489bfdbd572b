//! The user database. It may be a directory service, so any of this can block.

use governor::config::Config;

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
