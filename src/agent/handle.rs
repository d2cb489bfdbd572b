//! The way into the agent's loop from other tasks and threads.

use tokio::sync::{mpsc, oneshot};

use super::Agent;

pub(super) type Job = Box<dyn FnOnce(&mut Agent) + Send>;

#[derive(Clone, Debug)]
pub struct Handle(mpsc::UnboundedSender<Job>);

impl Handle {
    pub(super) fn channel() -> (Self, mpsc::UnboundedReceiver<Job>) {
        let (sender, jobs) = mpsc::unbounded_channel();
        (Self(sender), jobs)
    }

    pub fn post(&self, job: impl FnOnce(&mut Agent) + Send + 'static) {
        let _ = self.0.send(Box::new(job));
    }

    /// Nothing, if the agent has stopped. What the job changed is announced before it returns.
    pub async fn ask<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Agent) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.post(move |agent| {
            let outcome = job(agent);
            agent.announce_changes();
            let _ = reply.send(outcome);
        });
        answer.await.ok()
    }
}
