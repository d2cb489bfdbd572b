//! A timer that wakes its thread only once. tokio's timer also wakes it early, to move a distant
//! deadline down its timer wheel, which would add to an idle agent's wake-ups.

use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub struct AlarmClock {
    timer: AsyncFd<File>,
    set_for: Option<Duration>,
}

impl AlarmClock {
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
        Ok(Self { timer: super::register(timer, Interest::READABLE)?, set_for: None })
    }

    /// `moment` is on the clock of `host::now`. With none, it sleeps for ever.
    pub async fn sleep_until(&mut self, moment: Option<Duration>) -> io::Result<()> {
        let Some(moment) = moment else { return std::future::pending().await };
        if self.set_for.replace(moment) != Some(moment) {
            let it_value = Timespec::try_from(moment).map_err(io::Error::other)?;
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            timerfd_settime(&self.timer, TimerfdTimerFlags::ABSTIME, &once)?;
        }
        self.timer.async_io(Interest::READABLE, |mut timer| timer.read(&mut [0u8; 8])).await?;
        self.set_for = None;
        Ok(())
    }
}
