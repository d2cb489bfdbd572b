//! The metrics themselves. No build's name is a label: names are untrusted, and have no bound.
//!
//! Every counter is there from the start. Prometheus sees no increase in a series that begins at 1.

use governor::feature::{Amounts, CPU, DISK, KVM, MEM, counts_bytes};
use governor::history::Outcome;
use governor::{
    KillCause, RestartsView, Source, State, Status, Totals, UsageView, WAIT_BOUNDS_SECONDS, Waits,
};
use prometheus::proto::{Bucket, Histogram, Metric, MetricFamily, MetricType};
use prometheus::{GaugeVec, IntCounterVec, Opts, Registry, Result, TextEncoder};

const NAMESPACE: &str = "buildgovernor";
const UNLABELLED: [&str; 0] = [];

#[derive(Default)]
struct Families(Registry);

pub fn render((status, totals): (Status, Totals)) -> Result<String> {
    let families = Families::default();
    families.of_host(&status)?;
    families.of_resources(&status)?;
    families.of_requests(&status)?;
    families.of_the_past(&totals, status.restarts)?;
    let mut all = families.0.gather();
    all.push(histogram(totals.waits));
    TextEncoder::new().encode_to_string(&all)
}

impl Families {
    fn gauge(&self, name: &str, help: &str, labels: &[&str]) -> Result<GaugeVec> {
        let gauge = GaugeVec::new(Opts::new(name, help).namespace(NAMESPACE), labels)?;
        self.0.register(Box::new(gauge.clone())).map(|()| gauge)
    }

    fn single(&self, name: &str, help: &str, value: impl Into<f64>) -> Result<()> {
        let gauge = self.gauge(name, help, &[])?;
        gauge.get_metric_with_label_values(&UNLABELLED).map(|it| it.set(value.into()))
    }

    fn counter(&self, name: &str, help: &str, labels: &[&str]) -> Result<IntCounterVec> {
        let counter = IntCounterVec::new(Opts::new(name, help).namespace(NAMESPACE), labels)?;
        self.0.register(Box::new(counter.clone())).map(|()| counter)
    }

    fn of_host(&self, status: &Status) -> Result<()> {
        let host = &status.host;
        self.single("accepting", "1 if dispatchers should send work.", host.accepting)?;
        self.single("overloaded", "1 if the load has reached its threshold.", host.overloaded)?;
        self.single("drained", "1 if nothing is admitted.", host.drained)?;
        self.single("paused", "Whether root has paused the host.", host.paused)?;
        self.single("observe_only", "1 if builds are only observed.", status.is_observing())?;
        self.single("load_ratio", "The one-minute load over the cores, at most 1.", host.load)?;
        let (free, least) = (host.free_disk as f64, host.minimum_free_disk as f64);
        self.single("free_disk_bytes", "Free space in the fullest store.", free)?;
        self.single("minimum_free_disk_bytes", "With less, the host is not accepting.", least)?;
        self.single("speed_ratio", "The configured speed factor.", host.speed)?;
        let warnings = status.unenforced.len() as f64;
        self.single("unenforced", "Warnings of what is not enforced.", warnings)?;
        let help = "The share of the last 10 s that was lost to stalls.";
        let pressure = self.gauge("pressure_ratio", help, &["resource"])?;
        for (resource, share) in &host.pressure {
            pressure.get_metric_with_label_values(&[resource])?.set(*share);
        }
        let help = "1 for the state that each device unit is in.";
        let units = self.gauge("unit_state", help, &["resource", "unit", "state"])?;
        for unit in &status.units {
            let labels = [&unit.feature, &unit.index.to_string(), &unit.state];
            units.get_metric_with_label_values(&labels)?.set(1.0);
        }
        Ok(())
    }

    fn of_resources(&self, status: &Status) -> Result<()> {
        let list = |amounts: &'_ Amounts| {
            Vec::from_iter(amounts.iter().map(|(name, amount)| (name.to_owned(), amount as f64)))
        };
        let held = |name: &str| {
            status.grants.iter().map(|it| it.held.get(name) as f64).fold(0.0, |sum, it| sum + it)
        };
        let granted = status.host.capacity.iter().map(|(name, _)| (name.to_owned(), held(name)));
        let used = [
            (CPU, sum_of(status, |it| it.cores)),
            (MEM, sum_of(status, |it| it.memory_bytes as f64)),
            (DISK, sum_of(status, |it| it.disk_bytes as f64)),
            (KVM, sum_of(status, |it| it.vms as f64)),
        ];
        for (name, verb, amounts) in [
            ("capacity", "is offered", list(&status.host.capacity)),
            ("remaining", "is left", list(&status.host.remaining)),
            ("granted", "is declared or estimated for running builds", granted.collect()),
            ("used", "running builds use", used.map(|(name, it)| (name.to_owned(), it)).into()),
        ] {
            let help = format!("What {verb} of each counted resource.");
            let counted = self.gauge(name, &help, &["resource"])?;
            let help = format!("What {verb} of memory and disk.");
            let bytes = self.gauge(&format!("{name}_bytes"), &help, &["resource"])?;
            for (resource, amount) in amounts {
                let gauge = if counts_bytes(&resource) { &bytes } else { &counted };
                gauge.get_metric_with_label_values(&[resource])?.set(amount);
            }
        }
        Ok(())
    }

    fn of_requests(&self, status: &Status) -> Result<()> {
        let help = "Builds, commands and reservations.";
        let requests = self.gauge("requests", help, &["source", "state"])?;
        for source in [Source::Nix, Source::Guix, Source::Client, Source::Reservation] {
            for state in [State::Waiting, State::Granted] {
                let such =
                    status.grants.iter().filter(|it| (it.source, it.state) == (source, state));
                let labels = [source.name(), state.name()];
                requests.get_metric_with_label_values(&labels)?.set(such.count() as f64);
            }
        }
        let waiters =
            status.grants.iter().filter(|it| it.state == State::Waiting && it.cause != "resume");
        let longest_wait = waiters.map(|grant| grant.age_seconds).max().unwrap_or(0);
        let help = "The age of the oldest in line, unless it is paused.";
        self.single("longest_wait_seconds", help, longest_wait as f64)?;
        let frozen = sum_of(status, |it| it.frozen.into());
        self.single("frozen", "Builds that are frozen for want of memory or disk.", frozen)
    }

    fn of_the_past(&self, totals: &Totals, restarts: RestartsView) -> Result<()> {
        let RestartsView { count, lost_cpu_seconds } = restarts;
        for (name, help, value) in [
            ("restarts_total", "Builds that were restarted for want of memory or disk.", count),
            ("lost_cpu_seconds_total", "The CPU time that restarts threw away.", lost_cpu_seconds),
        ] {
            self.counter(name, help, &[])?.get_metric_with_label_values(&UNLABELLED)?.inc_by(value);
        }
        let help = "Builds and commands that have ended, as history has them.";
        let builds = self.counter("builds_total", help, &["source", "outcome"])?;
        for source in [Source::Nix, Source::Guix, Source::Client] {
            for outcome in Outcome::ALL {
                let labels = [source.name(), outcome.name()];
                builds.get_metric_with_label_values(&labels)?.inc_by(totals.ended(source, outcome));
            }
        }
        let kills = self.counter("kills_total", "Builds that the agent has ended.", &["cause"])?;
        for cause in KillCause::ALL {
            kills.get_metric_with_label_values(&[cause.name()])?.inc_by(totals.kills(cause));
        }
        Ok(())
    }
}

/// `sum` would give -0 for an idle host.
fn sum_of(status: &Status, amount: fn(&UsageView) -> f64) -> f64 {
    status.grants.iter().filter_map(|it| it.usage.as_ref()).fold(0.0, |sum, it| sum + amount(it))
}

/// The library's own histogram takes only single observations.
fn histogram(Waits { within, count, sum }: Waits) -> MetricFamily {
    let bucket = |(count, bound): (u64, u64)| {
        let mut bucket = Bucket::default();
        bucket.set_cumulative_count(count);
        bucket.set_upper_bound(bound as f64);
        bucket
    };
    let (mut histogram, mut metric, mut family) =
        (Histogram::default(), Metric::default(), MetricFamily::default());
    histogram.set_bucket(within.into_iter().zip(WAIT_BOUNDS_SECONDS).map(bucket).collect());
    histogram.set_sample_count(count);
    histogram.set_sample_sum(sum.as_secs_f64());
    metric.set_histogram(histogram);
    family.set_name(format!("{NAMESPACE}_wait_seconds"));
    family.set_help("How long builds stood in line, until they started or left it.".to_owned());
    family.set_field_type(MetricType::HISTOGRAM);
    family.set_metric(vec![metric]);
    family
}
