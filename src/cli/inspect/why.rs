//! `why`.

use std::time::Duration;

use anyhow::{Result, ensure};
use governor::GrantView;
use governor::text::{label, roughly};

use super::overview::Overview;
use crate::cli::locate;

pub async fn why(name: &str) -> Result<()> {
    let client = locate::connect().await?;
    let stories = client.call(|agent| agent.why(name)).await?;
    ensure!(
        !stories.is_empty(),
        "no running, waiting or recent build matches `{}`; `buildgovernor status` lists them",
        label(name)
    );
    let overview = Overview::new(client.status().await?);
    for (id, name, state, lines) in stories {
        let live = overview.status.grants.iter().find(|grant| grant.id == id);
        let state = live.map_or(state, |grant| describe(&overview, grant));
        let remark = if lines.is_empty() { "; it did not wait, and was not killed" } else { "" };
        print_line!("{name} ({id}): {state}{remark}");
        lines.iter().for_each(|line| print_line!("  {line}"));
    }
    Ok(())
}

fn describe(overview: &Overview, grant: &GrantView) -> String {
    let left = grant
        .seconds_left()
        .map(|it| format!("; {} until it is done", roughly(Duration::from_secs(it))));
    let (activity, user) = (grant.activity, overview.user_name(grant.user));
    format!("{activity}; asked for by {user}{}", left.unwrap_or_default())
}
