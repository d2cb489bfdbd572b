//! `history --export` and `history --import`.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use governor::history::Entry;

use crate::cli::locate;
use crate::format::history::Page;
use crate::host;

const MOST_MIB: u64 = 512;

pub async fn export() -> Result<()> {
    let (agent, mut entries, mut after) = (locate::connect().await?, Vec::<Entry>::new(), 0);
    loop {
        let batch = agent.export_history(after).await?;
        entries.extend(batch.entries);
        if batch.next >= batch.newest {
            let json = serde_json::to_string(&Page::of(entries))? + "\n";
            return std::io::Write::write_all(&mut std::io::stdout(), json.as_bytes())
                .context("cannot write the export");
        }
        after = batch.next;
    }
}

pub async fn import(path: &Path) -> Result<()> {
    let entries = read(path).with_context(|| format!("cannot import {}", path.display()))?;
    let (all, now_ms) = (entries.len(), host::unix_milliseconds());
    let mut entries = Vec::from_iter(entries.into_iter().filter_map(|it| it.made_safe(now_ms)));
    entries.sort_by_key(|entry| entry.ended_ms);
    let added = locate::connect().await?.import_history(&entries).await?;
    print_line!("added {added} of {all} builds");
    if entries.len() < all {
        let count = all - entries.len();
        print_line!(
            "left out {count} that ended in the future or have no known source; check both hosts' clocks"
        );
    }
    Ok(())
}

fn read(path: &Path) -> Result<Vec<Entry>> {
    let file = File::open(if path == Path::new("-") { Path::new("/dev/stdin") } else { path })?;
    let (most, too_large) = (MOST_MIB << 20, format!("an export has at most {MOST_MIB} MiB"));
    ensure!(file.metadata()?.len() <= most, too_large);
    let mut text = String::new();
    file.take(most + 1).read_to_string(&mut text).context("it is no UTF-8 text")?;
    ensure!(text.len() as u64 <= most, too_large);
    Page::parse(&text)
}
