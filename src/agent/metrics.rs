//! Prometheus metrics. No build's name is a label: names are untrusted, and have no bound.

use std::net::SocketAddr;
use std::time::Duration;

use governor::feature::{Amounts, DISK, MEM};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tracing::warn;

use super::{Agent, Handle, Source, State, Status};

const MAX_REQUEST_BYTES: u64 = 16 << 10;
const MAX_SCRAPERS: usize = 32;
const SCRAPE_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Exporter {
    address: Option<SocketAddr>,
    _task: JoinSet<()>,
}

impl Agent {
    /// Builds matter more than their metrics, so a failure is only a warning.
    pub(super) fn export_metrics(&mut self) {
        let wanted = self.settings.config.metrics_listen;
        if wanted == self.exporter.address {
            return;
        }
        self.exporter = Exporter::default();
        let Some(address) = wanted else { return };
        let (mut task, agent) = (JoinSet::new(), self.handle.clone());
        task.spawn(async move {
            match TcpListener::bind(address).await {
                Ok(listener) => serve(listener, agent).await,
                Err(error) => {
                    warn!("cannot serve metrics on {address}; change `metrics_listen`: {error}");
                    agent.post(|agent| agent.exporter.address = None);
                }
            }
        });
        self.exporter = Exporter { address: wanted, _task: task };
    }
}

async fn serve(listener: TcpListener, agent: Handle) {
    let mut scrapes = JoinSet::new();
    loop {
        while scrapes.try_join_next().is_some() {}
        if scrapes.len() >= MAX_SCRAPERS {
            scrapes.join_next().await;
        }
        match listener.accept().await {
            Ok((stream, _)) => {
                scrapes.spawn(tokio::time::timeout(SCRAPE_PATIENCE, answer(stream, agent.clone())));
            }
            Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
        }
    }
}

async fn answer(mut stream: TcpStream, agent: Handle) -> Option<()> {
    let mut head = BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).lines();
    let request = head.next_line().await.ok()??;
    while !head.next_line().await.ok()??.is_empty() {}
    let (status, body) = match asks_for_metrics(&request) {
        true => ("200 OK", render(&agent.ask(Agent::status).await?)),
        false => ("404 Not Found", "GET /metrics\n".to_owned()),
    };
    let reply = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
        body.len()
    );
    stream.write_all(reply.as_bytes()).await.ok()
}

fn asks_for_metrics(request: &str) -> bool {
    request.split([' ', '?']).take(2).eq(["GET", "/metrics"])
}

/// Each sample has its labels, in their braces.
type Samples = Vec<(String, f64)>;

fn render(status: &Status) -> String {
    let host = &status.host;
    let one = |value: f64| vec![(String::new(), value)];
    let resource = |name: &str| format!("{{resource=\"{name}\"}}");
    let amounts = |amounts: &Amounts, in_bytes: bool| -> Samples {
        let wanted = amounts.iter().filter(|(name, _)| [MEM, DISK].contains(name) == in_bytes);
        wanted.map(|(name, amount)| (resource(name), amount as f64)).collect()
    };
    let pressure = host.pressure.iter().map(|(name, share)| (resource(name), *share)).collect();
    let waiters = status.grants.iter().filter(|grant| grant.state == State::Waiting);
    let longest_wait = waiters.map(|grant| grant.age_seconds).max().unwrap_or(0);
    let units = status.units.iter().map(|unit| {
        let (feature, index, state) = (&unit.feature, unit.index, &unit.state);
        (format!("{{resource=\"{feature}\",unit=\"{index}\",state=\"{state}\"}}"), 1.0)
    });
    let gauges: [(&str, &str, Samples); 15] = [
        ("capacity", "What is offered of each counted resource.", amounts(&host.capacity, false)),
        ("capacity_bytes", "The memory and disk that are offered.", amounts(&host.capacity, true)),
        ("remaining", "What is left of each counted resource.", amounts(&host.remaining, false)),
        ("remaining_bytes", "The memory and disk that are left.", amounts(&host.remaining, true)),
        ("requests", "Builds, commands and reservations.", requests(status)),
        ("longest_wait_seconds", "The age of the oldest in line.", one(longest_wait as f64)),
        ("unit_state", "1 for the state that each device unit is in.", units.collect()),
        ("accepting", "1 if dispatchers should send work.", one(host.accepting.into())),
        ("overloaded", "1 if the load has reached its threshold.", one(host.overloaded.into())),
        ("drained", "1 if nothing is admitted.", one(host.drained.into())),
        ("load_ratio", "The one-minute load over the cores, at most 1.", one(host.load)),
        ("pressure_ratio", "The share of the last 10 s that was lost to stalls.", pressure),
        ("free_disk_bytes", "Free space in the fullest store.", one(host.free_disk as f64)),
        ("speed_ratio", "The configured speed factor.", one(host.speed)),
        ("unenforced", "Warnings of what is not enforced.", one(status.unenforced.len() as f64)),
    ];
    let mut text = String::new();
    for (name, help, samples) in gauges {
        let name = format!("buildgovernor_{name}");
        text += &format!("# HELP {name} {help}\n# TYPE {name} gauge\n");
        text.extend(samples.iter().map(|(labels, value)| format!("{name}{labels} {value}\n")));
    }
    text
}

fn requests(status: &Status) -> Samples {
    let mut samples = Samples::new();
    for source in [Source::Nix, Source::Guix, Source::Client, Source::Reservation] {
        for state in [State::Waiting, State::Granted] {
            let such = status.grants.iter().filter(|it| (it.source, it.state) == (source, state));
            let labels = format!("{{source=\"{}\",state=\"{}\"}}", source.name(), state.name());
            samples.push((labels, such.count() as f64));
        }
    }
    samples
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_request() {
        governor::fuzz::text(&["GET /metrics?a HTTP/1.1"], |request| {
            assert!(!asks_for_metrics(request) || request.starts_with("GET"));
            asks_for_metrics(request)
        });
    }
}
