//! Serves Prometheus metrics over HTTP.

mod families;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use governor::{Status, Totals};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use prometheus::TEXT_FORMAT;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{AbortHandle, JoinSet};

const MAX_REQUEST_BYTES: usize = 16 << 10;
const MAX_CONNECTIONS: usize = 64;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns only if it cannot listen. Dropping it closes every connection.
pub async fn serve(
    address: SocketAddr,
    look: impl Fn() -> (Status, Totals) + Clone + Send + 'static,
) -> io::Result<Infallible> {
    let listener = TcpListener::bind(address).await?;
    let (mut tasks, mut oldest_first) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        let stream = crate::host::sockets::next_client("metrics", || listener.accept()).await;
        while tasks.try_join_next().is_some() {}
        oldest_first.retain(|task| !task.is_finished());
        // A real scrape is over at once, so the oldest connection is the least likely to be one.
        if oldest_first.len() >= MAX_CONNECTIONS {
            oldest_first.pop_front().inspect(AbortHandle::abort);
        }
        oldest_first.push_back(tasks.spawn(answer(stream, look.clone())));
        // Otherwise a burst of connections could push one out before it has been read.
        tokio::task::yield_now().await;
    }
}

async fn answer(stream: TcpStream, look: impl Fn() -> (Status, Totals)) {
    let service = service_fn(move |request: Request<_>| {
        let (code, body) = match (request.method(), request.uri().path()) {
            (&Method::GET, "/metrics") => families::render(look()).map_or_else(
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
