//! `set`, `pause`, `resume`, `cancel`, `drain` and `undrain`.

use anyhow::{Result, ensure};
use governor::text::{join, label};
use wildmatch::WildMatch;

use super::arguments::Set;
use super::locate;
use crate::agent::{GrantView, State};
use crate::dbus::Client;

pub async fn set(arguments: Set) -> Result<()> {
    let client = locate::connect().await?;
    let Some(name) = &arguments.grant else {
        client.set_offer(&arguments.amounts, arguments.lifetime).await?;
        print_line!("offering {}", join(client.status().await?.host.capacity.words(), ","));
        return Ok(());
    };
    for grant in chosen(&client, Some(name), is_running).await? {
        client.resize(grant.id, &arguments.amounts, arguments.lifetime).await?;
        print_line!("set {} ({})", grant.name, grant.id);
    }
    Ok(())
}

pub async fn pause(name: Option<&str>, paused: bool) -> Result<()> {
    let (method, done) = if paused { ("Pause", "paused") } else { ("Resume", "resumed") };
    steer_each(name, is_running, method, done).await
}

pub async fn cancel(name: &str) -> Result<()> {
    steer_each(Some(name), |_| true, "Cancel", "cancelled").await
}

pub async fn drain(unit: Option<&str>, drained: bool) -> Result<()> {
    let client = locate::connect().await?;
    match unit {
        Some(unit) => client.drain_unit(unit, drained).await?,
        None => client.drain(drained).await?,
    }
    Ok(())
}

fn is_running(grant: &GrantView) -> bool {
    grant.state == State::Granted && grant.jobs > 0
}

/// One that fails, perhaps because it has just ended, does not spare the others.
async fn steer_each(
    name: Option<&str>,
    can_be: fn(&GrantView) -> bool,
    method: &str,
    done: &str,
) -> Result<()> {
    let client = locate::connect().await?;
    let mut outcome: Result<()> = Ok(());
    for grant in chosen(&client, name, can_be).await? {
        match client.steer(grant.id, method).await {
            Ok(()) => print_line!("{done} {} ({})", grant.name, grant.id),
            Err(refusal) => outcome = Err(refusal.into()),
        }
    }
    outcome
}

/// Unlike `why`, a part of a name is not enough. With no name, all that this user may steer.
async fn chosen(
    client: &Client,
    name: Option<&str>,
    can_be: fn(&GrantView) -> bool,
) -> Result<Vec<GrantView>> {
    let mut grants = client.status().await?.grants;
    let Some(name) = name else {
        let uid = rustix::process::geteuid().as_raw();
        return Ok(grants
            .into_iter()
            .filter(|grant| can_be(grant) && [0, grant.uid].contains(&uid))
            .collect());
    };
    let (is_id, pattern) = (name.parse::<u64>().is_ok(), WildMatch::new(name));
    grants.retain(
        |grant| if is_id { grant.id.to_string() == name } else { pattern.matches(&grant.name) },
    );
    ensure!(
        !grants.is_empty(),
        "no build is called `{}`; give its id, its whole name or a pattern with *",
        label(name)
    );
    grants.retain(can_be);
    ensure!(!grants.is_empty(), "`{}` has no running processes to steer", label(name));
    Ok(grants)
}
