//! `export`: this host, or a machines file, in a dispatcher's words.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use governor::feature::is_valid_name;
use governor::text::label;

use super::arguments::{Export, Login};
use crate::cli::locate;
use crate::daemon::Nix;
use crate::fleet::formats::{self, Room};
use crate::fleet::{Builder, Machine, Menu, bazel};
use crate::host::{self, AtPath};

const HOST_KEY: &str = "/etc/ssh/ssh_host_ed25519_key.pub";

pub async fn export(what: Export) -> Result<()> {
    let text = match what {
        Export::NixMachines { uri, from, groups, output, login } => {
            let text = match from {
                Some(file) => expand(&file, &groups)?,
                None => formats::nix_machine(&this_host(uri, login, Nix::read()).await?),
            };
            if let Some(path) = output {
                return Ok(host::replace_file(&path, text.as_bytes(), 0o644).at(&path)?);
            }
            text
        }
        Export::HydraBuilder => {
            let builder =
                this_host(Some("localhost".to_owned()), Login::default(), Nix::read()).await?;
            let limits = crate::config_file::load(None)?.health.max_pressure;
            let of_memory = limits.into_iter().find(|(name, _)| *name == "memory");
            formats::hydra_builder_settings(&builder, of_memory.map(|(_, share)| share))
        }
        Export::GuixMachines { address, login } => {
            let builder = this_host(address, login, None).await?;
            ensure!(
                builder.machine.host_key.is_some(),
                "Guix needs the host's key, and there is no {HOST_KEY}; name one with --host-key"
            );
            formats::guix_machines(&formats::guix_records(&builder, Room::Total))
        }
        Export::DistccHosts { host } => {
            let builder = this_host(host, Login::default(), None).await?;
            let entry = formats::distcc_host(&builder, Room::Total);
            let port = builder.address.and_then(|address| Some(format!(":{}/", address.port?)));
            entry.context("that is no host name")?.replace('/', port.as_deref().unwrap_or("/"))
        }
        Export::Bazelrc { targets } => {
            let mut wrapper = vec![std::env::current_exe()?, "bazel-test".into()];
            if let Some(targets) = targets {
                wrapper.extend(["--targets".into(), std::path::absolute(targets)?]);
            }
            let wrapper = Vec::from_iter(wrapper.iter().map(|word| word.display().to_string()));
            bazel::bazelrc(&own_menu().await?.offer.counted(), &wrapper)?
        }
        Export::BazelPlatform => bazel::platform(&own_menu().await?.offer),
    };
    text.lines().for_each(|line| print_line!("{line}"));
    Ok(())
}

fn expand(file: &Path, groups: &[String]) -> Result<String> {
    let groups: Vec<String> = groups.iter().filter(|group| !group.is_empty()).cloned().collect();
    ensure!(groups.iter().all(|group| is_valid_name(group)), "--groups takes names such as `test`");
    let line = |Builder { machine, .. }| {
        let supported = Menu::written(&machine.supported, &groups)?.spellings();
        Ok(format!("{}\n", Machine { supported, ..machine }))
    };
    super::read_machines(file)?.into_iter().map(line).collect()
}

async fn own_menu() -> Result<Menu> {
    Ok(this_host(Some("localhost".to_owned()), Login::default(), None).await?.menu)
}

async fn this_host(uri: Option<String>, login: Login, nix: Option<Nix>) -> Result<Builder> {
    let host_name =
        || std::fs::read_to_string("/proc/sys/kernel/hostname").map(|it| it.trim().to_owned());
    let uri = uri.map_or_else(host_name, Ok)?;
    let host_key = match &login.host_key {
        Some(path) => Some(std::fs::read(path).at(path)?),
        None => std::fs::read(HOST_KEY).ok(),
    };
    let setting = |name: &str| nix.as_ref().map(|nix| nix.words(name)).unwrap_or_default();
    let systems = match login.systems.is_empty() {
        true => [setting("system"), setting("extra-platforms")].concat(),
        false => login.systems,
    };
    for word in systems.iter().chain(&login.key).chain([&uri]) {
        ensure!(
            !word.is_empty() && !word.contains(char::is_whitespace),
            "`{}` cannot be a column of a machines file, which has no way to quote a space",
            label(word)
        );
    }
    // Nix has its counted features from the agent, and they may be out of date, so they are left
    // out.
    let supported = setting("system-features").into_iter().filter(|it| !it.contains([':', '=']));
    let machine = Machine {
        uri,
        systems,
        key: login.key,
        supported: supported.collect(),
        host_key: host_key.map(|key| BASE64_STANDARD.encode(key)),
        ..Machine::default()
    };
    let mut builder = Builder::new(Machine::parse(&machine.to_string())?)?;
    builder.update(locate::connect().await?.host().await?, None)?;
    Ok(builder)
}
