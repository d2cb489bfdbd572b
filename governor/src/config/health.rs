//! When the host tells dispatchers to send their work elsewhere, and where its metrics are served.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use serde::Deserialize;
use toml::{Spanned, Value};

use super::source::{Result, mistake, read_size};
use crate::feature::MIB;

/// These two are the values that Guix uses for offloading.
const OVERLOAD_THRESHOLD: f64 = 0.8;
const MINIMUM_FREE_DISK: u64 = 100 * MIB;
/// Busy builds stall on processors and disks all day, but a host that waits for memory is unwell.
const MAX_MEMORY_PRESSURE: f64 = 0.5;
pub const MAX_SPEED: f64 = 1e6;

#[derive(Clone, Debug, PartialEq)]
pub struct Health {
    pub overload_threshold: Option<f64>,
    pub minimum_free_disk: u64,
    pub speed: f64,
    /// By the kernel's names: `cpu`, `memory` and `io`.
    pub max_pressure: BTreeMap<&'static str, f64>,
}

impl Default for Health {
    fn default() -> Self {
        Self {
            overload_threshold: Some(OVERLOAD_THRESHOLD),
            minimum_free_disk: MINIMUM_FREE_DISK,
            speed: 1.0,
            max_pressure: BTreeMap::from([("memory", MAX_MEMORY_PRESSURE)]),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table that starts with [health]")]
pub(super) struct HealthTable {
    overload_threshold: Option<Spanned<Value>>,
    minimum_free_disk: Option<Spanned<String>>,
    speed: Option<Spanned<Value>>,
    max_cpu_pressure: Option<Spanned<Value>>,
    max_memory_pressure: Option<Spanned<Value>>,
    max_io_pressure: Option<Spanned<Value>>,
}

impl HealthTable {
    pub fn apply(&self, health: &mut Health) -> Result<()> {
        if let Some(threshold) = &self.overload_threshold {
            health.overload_threshold = read_share(threshold)?;
        }
        if let Some(size) = &self.minimum_free_disk {
            health.minimum_free_disk = read_size(size)?;
        }
        if let Some(speed) = &self.speed {
            health.speed = number(speed, MAX_SPEED, "a speed is a number above 0, such as 1.5")?;
        }
        for (resource, written) in [
            ("cpu", &self.max_cpu_pressure),
            ("memory", &self.max_memory_pressure),
            ("io", &self.max_io_pressure),
        ] {
            if let Some(written) = written {
                health.max_pressure.remove(resource);
                health.max_pressure.extend(read_share(written)?.map(|max| (resource, max)));
            }
        }
        Ok(())
    }
}

fn number(written: &Spanned<Value>, most: f64, advice: &str) -> Result<f64> {
    let value = written.get_ref();
    let number = value.as_float().or(value.as_integer().map(|whole| whole as f64));
    number.filter(|it| *it > 0.0 && *it <= most).map_or(mistake(written, advice), Ok)
}

/// Nothing for `false`.
fn read_share(written: &Spanned<Value>) -> Result<Option<f64>> {
    let advice = "write a number above 0 and up to 1, such as 0.8, or false for no limit";
    let is_lifted = written.get_ref().as_bool() == Some(false);
    if is_lifted { Ok(None) } else { number(written, 1.0, advice).map(Some) }
}

/// A port alone is on loopback.
pub(super) fn read_metrics_address(written: &Spanned<Value>) -> Result<SocketAddr> {
    let text = written.get_ref().as_str().map_or(written.get_ref().to_string(), str::to_owned);
    let on_loopback = |port: u16| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let advice = "write a port such as 9750, or an address and port such as \"[::1]:9750\"";
    text.trim().parse().map(on_loopback).or(text.trim().parse()).or(mistake(written, advice))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use crate::config::Config;

    fn parse(text: &str) -> Result<Config, String> {
        Config::parse(Path::new("c"), text.as_bytes()).map_err(|error| error.to_string())
    }

    #[test]
    fn limits_can_be_set_and_lifted() {
        let text = "[health]\noverload_threshold = false\nminimum_free_disk = '2G'\nspeed = 2\n\
                    max_memory_pressure = false\nmax_io_pressure = 0.9";
        let health = parse(text).unwrap().health;
        assert_eq!((health.overload_threshold, health.speed), (None, 2.0));
        assert_eq!(health.minimum_free_disk, 2 << 30);
        assert_eq!(Vec::from_iter(health.max_pressure), [("io", 0.9)]);
    }

    #[test]
    fn a_wrong_value_names_its_line() {
        for wrong in
            ["overload_threshold = 80", "speed = 0", "speed = nan", "max_io_pressure = true"]
        {
            assert!(parse(&format!("[health]\n{wrong}")).unwrap_err().starts_with("c:2: "));
        }
        assert!(parse("metrics_listen = 70000").unwrap_err().starts_with("c:1: write a port"));
    }

    #[test]
    fn metrics_are_off_until_asked_for_and_then_on_loopback() {
        let address = |text| parse(text).unwrap().metrics_listen.map(|at| at.to_string());
        assert_eq!(address(""), None);
        assert_eq!(address("metrics_listen = 9750").unwrap(), "127.0.0.1:9750");
        assert_eq!(address("metrics_listen = '[::1]:80'").unwrap(), "[::1]:80");
    }
}
