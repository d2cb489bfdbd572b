//! Serves Prometheus metrics. No build's name is a label: names are untrusted, and have no bound.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use governor::feature::counts_bytes;
use governor::{RestartsView, Source, State, Status};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use prometheus::{GaugeVec, IntCounter, Opts, Registry, TEXT_FORMAT, TextEncoder};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};

const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_CONNECTIONS: usize = 64;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_secs(1);

/// Returns only if it cannot listen. Dropping it closes every connection.
pub async fn serve(
    address: SocketAddr,
    status: impl Fn() -> Status + Clone + Send + 'static,
) -> io::Result<Infallible> {
    let listener = TcpListener::bind(address).await?;
    let (mut tasks, mut oldest_first) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        oldest_first.retain(|task| !task.is_finished());
        // A real scrape is over at once, so the oldest connection is the least likely to be one.
        if oldest_first.len() >= MAX_CONNECTIONS {
            oldest_first.pop_front().inspect(AbortHandle::abort);
        }
        oldest_first.push_back(tasks.spawn(answer(stream, status.clone())));
        // Otherwise a burst of connections could push one out before it has been read.
        tokio::task::yield_now().await;
    }
}

async fn answer(stream: TcpStream, status: impl Fn() -> Status) {
    let service = service_fn(move |request: Request<_>| {
        let (code, body) = match (request.method(), request.uri().path()) {
            (&Method::GET, "/metrics") => render(&status()).map_or_else(
                |error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
                |text| (StatusCode::OK, text),
            ),
            _ => (StatusCode::NOT_FOUND, "GET /metrics\n".to_owned()),
        };
        let response = Response::builder().status(code).header(header::CONTENT_TYPE, TEXT_FORMAT);
        std::future::ready(response.body(body))
    });
    let mut server = http1::Builder::new();
    server.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST_BYTES);
    let connection = server.serve_connection(TokioIo::new(stream), service);
    let _ = tokio::time::timeout(SCRAPE_TIMEOUT, connection).await;
}

fn render(status: &Status) -> prometheus::Result<String> {
    let (host, registry) = (&status.host, Registry::new());
    let gauge = |name: &str, help: &str, labels: &[&str]| {
        let gauge = GaugeVec::new(Opts::new(name, help).namespace("buildgovernor"), labels)?;
        registry.register(Box::new(gauge.clone())).map(|()| gauge)
    };

    let waiters = status.grants.iter().filter(|grant| grant.state == State::Waiting);
    let longest_wait = waiters.map(|grant| grant.age_seconds).max().unwrap_or(0);
    for (name, help, value) in [
        ("longest_wait_seconds", "The age of the oldest in line.", longest_wait as f64),
        ("accepting", "1 if dispatchers should send work.", host.accepting.into()),
        ("overloaded", "1 if the load has reached its threshold.", host.overloaded.into()),
        ("drained", "1 if nothing is admitted.", host.drained.into()),
        ("load_ratio", "The one-minute load over the cores, at most 1.", host.load),
        ("free_disk_bytes", "Free space in the fullest store.", host.free_disk as f64),
        ("speed_ratio", "The configured speed factor.", host.speed),
        ("unenforced", "Warnings of what is not enforced.", status.unenforced.len() as f64),
    ] {
        gauge(name, help, &[])?.get_metric_with_label_values::<&str>(&[])?.set(value);
    }

    let RestartsView { count, lost_cpu_seconds } = status.restarts;
    for (name, help, value) in [
        ("restarts_total", "Builds that were restarted for want of memory.", count),
        ("lost_cpu_seconds_total", "The CPU time that restarts threw away.", lost_cpu_seconds),
    ] {
        let counter = IntCounter::with_opts(Opts::new(name, help).namespace("buildgovernor"))?;
        counter.inc_by(value);
        registry.register(Box::new(counter))?;
    }

    for (name, help, amounts) in [
        ("capacity", "What is offered of each counted resource.", &host.capacity),
        ("capacity_bytes", "The memory and disk that are offered.", &host.capacity),
        ("remaining", "What is left of each counted resource.", &host.remaining),
        ("remaining_bytes", "The memory and disk that are left.", &host.remaining),
    ] {
        let gauge = gauge(name, help, &["resource"])?;
        for (resource, amount) in amounts.iter() {
            if counts_bytes(resource) == name.ends_with("_bytes") {
                gauge.get_metric_with_label_values(&[resource])?.set(amount as f64);
            }
        }
    }

    let help = "The share of the last 10 s that was lost to stalls.";
    let pressure = gauge("pressure_ratio", help, &["resource"])?;
    for (resource, share) in &host.pressure {
        pressure.get_metric_with_label_values(&[resource])?.set(*share);
    }

    let help = "1 for the state that each device unit is in.";
    let units = gauge("unit_state", help, &["resource", "unit", "state"])?;
    for unit in &status.units {
        let labels = [&unit.feature, &unit.index.to_string(), &unit.state];
        units.get_metric_with_label_values(&labels)?.set(1.0);
    }

    let requests = gauge("requests", "Builds, commands and reservations.", &["source", "state"])?;
    for source in [Source::Nix, Source::Guix, Source::Client, Source::Reservation] {
        for state in [State::Waiting, State::Granted] {
            let such = status.grants.iter().filter(|it| (it.source, it.state) == (source, state));
            let sample = requests.get_metric_with_label_values(&[source.name(), state.name()])?;
            sample.set(such.count() as f64);
        }
    }
    TextEncoder::new().encode_to_string(&registry.gather())
}
