//! A local daemon that follows the agent over D-Bus. It prints how many jobs of 1 core and 1 GiB
//! there is room for, each time that changes; a CI runner would set its concurrency from that.
//!
//!     cargo run --example follow_capacity

use std::collections::HashMap;

use futures_util::{StreamExt, stream};
use zbus::connection::Builder;

#[zbus::proxy(
    interface = "org.buildgovernor.Governor1",
    default_service = "org.buildgovernor.Governor1",
    default_path = "/org/buildgovernor/Governor1"
)]
trait Governor {
    #[zbus(property)]
    fn remaining(&self) -> zbus::Result<HashMap<String, u64>>;
    #[zbus(property)]
    fn accepting(&self) -> zbus::Result<bool>;
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> zbus::Result<()> {
    // A private agent is on no bus, and names its socket.
    let builder = match std::env::var_os("BUILDGOVERNOR_SOCKET") {
        Some(path) => Builder::unix_stream(tokio::net::UnixStream::connect(path).await?).p2p(),
        None => Builder::system()?,
    };
    let governor = GovernorProxy::new(&builder.build().await?).await?;
    // Each stream begins with the present value.
    let mut changes = stream::select(
        governor.receive_remaining_changed().await.map(drop),
        governor.receive_accepting_changed().await.map(drop),
    );
    let mut printed: Option<u64> = None;
    while changes.next().await.is_some() {
        let remaining = governor.remaining().await?;
        let left = |name: &str| remaining.get(name).copied().unwrap_or(0);
        let jobs = if governor.accepting().await? { left("cpu").min(left("mem") >> 30) } else { 0 };
        if printed.replace(jobs) != Some(jobs) {
            println!("room for {jobs}");
        }
    }
    Ok(())
}
