//! `set`, `pause`, `resume`, `cancel`, `drain` and `undrain`.

use std::time::Duration;

use anyhow::{Result, ensure};
use governor::text::{join, label};
use governor::{GrantView, State};
use wildmatch::WildMatch;

use super::arguments::{Drain, Set};
use super::{complain, locate};
use crate::dbus::{Client, GrantProxy, grant_path};

const DRAIN_POLL: Duration = Duration::from_millis(200);

pub async fn set(Set { amounts, grant, lifetime, .. }: Set) -> Result<()> {
    let client = locate::connect().await?;
    // 0 stands for no end.
    let lifetime_ms = lifetime.map_or(0, |time| time.as_millis().clamp(1, u64::MAX.into()) as u64);
    let Some(name) = &grant else {
        client.call(|agent| agent.set_offer(&amounts, lifetime_ms)).await?;
        print_line!("offering {}", join(client.status().await?.host.capacity.words(), ","));
        return Ok(());
    };
    let resize = async |grant: &GrantProxy<'_>| grant.resize(&amounts, lifetime_ms).await;
    for grant in chosen(&client, name, is_running).await? {
        client.call_grant(&grant_path(grant.id), resize).await?;
        print_line!("set {} ({})", grant.name, grant.id);
    }
    Ok(())
}

pub async fn pause(name: Option<&str>) -> Result<()> {
    let client = locate::connect().await?;
    let grants = match name {
        Some(name) => chosen(&client, name, is_running).await?,
        None => {
            client.call(|agent| agent.pause_all(true)).await?;
            let status = client.status().await?;
            let whose = if status.paused_users.contains(&own_uid()) { " of yours" } else { "" };
            print_line!("no new build{whose} starts until `buildgovernor resume`");
            status.grants.into_iter().filter(|it| is_running(it) && is_own(it)).collect()
        }
    };
    steer_each(&client, grants, GrantProxy::pause, "paused").await
}

pub async fn resume(name: Option<&str>) -> Result<()> {
    let client = locate::connect().await?;
    let grants = match name {
        Some(name) => chosen(&client, name, is_running).await?,
        None => {
            let before = client.status().await?;
            client.call(|agent| agent.pause_all(false)).await?;
            ensure!(
                !client.host().await?.paused,
                "root has paused the host, and only root may resume it"
            );
            let paused = before.grants.into_iter().filter(|it| it.paused && is_own(it));
            let paused: Vec<GrantView> = paused.collect();
            if before.host.paused || before.paused_users.into_iter().any(may_act_for) {
                print_line!("new builds may start");
            } else if paused.is_empty() {
                print_line!("nothing of yours is paused");
            }
            paused
        }
    };
    steer_each(&client, grants, GrantProxy::resume, "resumed").await
}

pub async fn cancel(name: &str) -> Result<()> {
    let client = locate::connect().await?;
    let grants = chosen(&client, name, |_| true).await?;
    steer_each(&client, grants, GrantProxy::cancel, "cancelled").await
}

pub async fn drain(Drain { only, wait }: Drain) -> Result<()> {
    let client = set_drained(only.unit.as_deref(), true).await?;
    if !wait {
        return Ok(());
    }
    for grant in client.status().await?.grants.iter().filter(|grant| grant.paused) {
        let (name, id) = (&grant.name, grant.id);
        complain(format_args!("{name} ({id}) is paused, and will not end until it is resumed"));
    }
    let mut host = client.host().await?;
    while host.running > 0 {
        tokio::time::sleep(DRAIN_POLL).await;
        host = client.host().await?;
        ensure!(host.drained, "the drain was undone");
    }
    print_line!("nothing is running");
    if host.waiting > 0 {
        complain(format_args!("{} in line will wait for `buildgovernor undrain`", host.waiting));
    }
    Ok(())
}

pub async fn undrain(unit: Option<&str>) -> Result<()> {
    set_drained(unit, false).await.map(drop)
}

async fn set_drained(unit: Option<&str>, drained: bool) -> Result<Client> {
    let client = locate::connect().await?;
    match unit {
        Some(unit) => client.call(|agent| agent.drain_unit(unit, drained)).await,
        None => client.call(|agent| agent.drain(drained)).await,
    }?;
    Ok(client)
}

fn is_running(grant: &GrantView) -> bool {
    grant.state == State::Granted && grant.jobs > 0
}

fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// To root, all are.
fn is_own(grant: &GrantView) -> bool {
    may_act_for(grant.user)
}

fn may_act_for(user: u32) -> bool {
    [0, user].contains(&own_uid())
}

/// A client may give up its other builds as soon as one is cancelled.
async fn steer_each(
    client: &Client,
    grants: Vec<GrantView>,
    method: impl AsyncFn(&GrantProxy<'static>) -> zbus::Result<()>,
    done: &str,
) -> Result<()> {
    let mut outcome: Result<()> = Ok(());
    for grant in grants {
        match client.call_grant(&grant_path(grant.id), &method).await {
            Ok(()) => print_line!("{done} {} ({})", grant.name, grant.id),
            Err(_) if client.status().await?.grants.iter().all(|it| it.id != grant.id) => {
                print_line!("{} ({}) has ended meanwhile", grant.name, grant.id)
            }
            Err(refusal) => outcome = Err(refusal.into()),
        }
    }
    outcome
}

/// Unlike `why`, a part of a name is not enough. A user who has such builds means only those.
async fn chosen(
    client: &Client,
    name: &str,
    can_be: fn(&GrantView) -> bool,
) -> Result<Vec<GrantView>> {
    let mut grants = client.status().await?.grants;
    let (is_id, pattern) = (name.parse::<u64>().is_ok(), WildMatch::new(name));
    let near = grants.iter().find(|it| it.name.contains(name)).map(|it| it.name.clone());
    grants.retain(|it| if is_id { it.id.to_string() == name } else { pattern.matches(&it.name) });
    let name = label(name);
    let advice = near.map_or("`buildgovernor status` lists them".to_owned(), |near| {
        format!("give a pattern or a whole name, such as `{near}`")
    });
    ensure!(!grants.is_empty(), "no running or waiting build matches `{name}`; {advice}");
    if grants.iter().any(is_own) {
        grants.retain(is_own);
    }
    grants.retain(can_be);
    ensure!(!grants.is_empty(), "`{name}` has no running processes to steer");
    Ok(grants)
}
