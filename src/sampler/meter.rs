//! Measuring one build, for the pressure ladder now and for history at its end.

use std::collections::BTreeMap;
use std::time::Duration;

use governor::Reading;
use governor::feature::MIB;
use governor::history::{Point, Sample};
use governor::scheduler::JobReading;

use super::files::Files;
use super::vms::Vms;
use crate::cgroup::Cgroup;
use crate::host;

const CPU_INTERVAL: Duration = Duration::from_millis(480);
/// Below this it does not matter how the memory is divided among processes.
const LEAST_CENSUS: u64 = 16 * MIB;
const MOST_PROCESSES: usize = 4096;
/// When a build's profile has this many points, every second one is dropped.
const MOST_POINTS: usize = 48;

#[derive(Default)]
pub(super) struct Meter {
    pub sample: Sample,
    pub profile: Vec<Point>,
    /// Only a sandbox has these.
    pub files: Option<Files>,
    pub vms: Vms,
    disk_bytes: [u64; 2],
    resident: u64,
    pub tmpfs: u64,
    /// What it has outside its jobs.
    floor: u64,
    jobs: BTreeMap<u32, JobReading>,
    cores: f64,
    floor_cores: f64,
    /// The CPU time of its jobs since the build's own was last read.
    cpu_of_jobs: Duration,
    /// The peak at which its processes were last counted.
    census_bytes: u64,
    most_reclaimable: u64,
    cpu_read_ms: Option<u64>,
    point_spacing_ms: u64,
}

impl Meter {
    /// What the kernel does not account for reads as nothing.
    pub fn read(
        &mut self,
        cgroup: &Cgroup,
        age: Duration,
        may_be_swapped: bool,
        jobs: &[(u32, JobReading)],
    ) -> Reading {
        let memory = cgroup.memory().unwrap_or_default();
        let swapped = may_be_swapped.then(|| cgroup.swapped()).flatten().unwrap_or(0);
        (self.resident, self.tmpfs) = (memory.resident, memory.tmpfs);
        self.most_reclaimable = self.most_reclaimable.max(memory.reclaimable);
        self.sample.peak_bytes = self.sample.peak_bytes.max(memory.resident + swapped);
        self.follow_jobs(jobs);
        if self.floor > LEAST_CENSUS.max(self.census_bytes + self.census_bytes / 8) {
            self.count_processes(cgroup);
        }
        let age_ms = age.as_millis() as u64;
        let is_due =
            self.cpu_read_ms.is_none_or(|last| age >= Duration::from_millis(last) + CPU_INTERVAL);
        let cpu_demand =
            is_due.then(|| self.read_cpu(cgroup, age_ms) + cgroup.cpu_stall().unwrap_or_default());
        Reading {
            resident: self.resident,
            swapped,
            in_jobs: self.resident - self.floor,
            peak_bytes: self.sample.peak_bytes,
            cpu_time: Duration::from_millis(self.sample.cpu_ms),
            cores: self.cores,
            floor_cores: self.floor_cores,
            cpu_demand,
            large_processes: self.sample.large_processes,
            disk_bytes: self.disk_bytes,
            vms: self.vms.now(),
            most_vms: self.vms.most,
            ..Reading::default()
        }
    }

    pub fn read_files(&mut self, measure: impl FnOnce(&mut Files) -> [u64; 2]) {
        let Some(bytes) = self.files.as_mut().map(measure) else { return };
        self.sample.build_directory_bytes = self.sample.build_directory_bytes.max(bytes[0]);
        self.sample.output_bytes = self.sample.output_bytes.max(bytes[1]).max(1);
        self.disk_bytes = bytes;
    }

    fn follow_jobs(&mut self, jobs: &[(u32, JobReading)]) {
        let before = std::mem::replace(&mut self.jobs, jobs.iter().copied().collect());
        let bytes =
            |jobs: &BTreeMap<u32, JobReading>| jobs.values().map(|job| job.bytes).sum::<u64>();
        let floor = self.resident.saturating_sub(bytes(&self.jobs));
        // The kernel takes a moment to free what a job has given up.
        let has_given_up = before
            .iter()
            .any(|(pid, old)| self.jobs.get(pid).is_none_or(|new| new.bytes < old.bytes / 2));
        self.floor = if has_given_up { floor.min(self.floor) } else { floor };
        self.sample.floor_bytes = self.sample.floor_bytes.max(self.floor);
        for (pid, job) in jobs {
            let earlier = before.get(pid).map(|it| it.cpu_time).unwrap_or_default();
            self.cpu_of_jobs += job.cpu_time.saturating_sub(earlier);
        }
    }

    /// For a cgroup that has just emptied.
    pub fn finish(&mut self, cgroup: &Cgroup, age: Duration) {
        self.sample.peak_bytes = self.peak(cgroup);
        if self.sample.peak_bytes > 2 * self.census_bytes {
            (self.sample.largest_process_bytes, self.sample.large_processes) = (0, 0);
        }
        (self.sample.duration_ms, self.sample.vms) = (age.as_millis() as u64, self.vms.most);
        self.point_spacing_ms = 0;
        self.read_cpu(cgroup, self.sample.duration_ms);
    }

    /// The kernel's high-water mark catches a peak that fell between two samples. It includes the
    /// page cache, so the most cache that was seen is subtracted.
    pub fn peak(&self, cgroup: &Cgroup) -> u64 {
        let marked = cgroup.most_memory_charged().zip(cgroup.memory()).map(|(most, memory)| {
            most.saturating_sub(self.most_reclaimable.max(memory.reclaimable))
        });
        self.sample.peak_bytes.max(marked.unwrap_or(0))
    }

    fn count_processes(&mut self, cgroup: &Cgroup) {
        let pids = cgroup.members().into_iter().filter(|pid| !self.jobs.contains_key(pid));
        let sizes: Vec<u64> = pids.take(MOST_PROCESSES).filter_map(host::private_memory).collect();
        let largest = sizes.iter().copied().max().unwrap_or(0);
        self.census_bytes = self.floor;
        self.sample.tmpfs_bytes = self.tmpfs;
        self.sample.largest_process_bytes = largest;
        self.sample.large_processes =
            sizes.iter().filter(|size| **size > largest / 4).count() as u64;
    }

    fn read_cpu(&mut self, cgroup: &Cgroup, age_ms: u64) -> Duration {
        let cpu_time = cgroup.cpu_time().unwrap_or(Duration::from_millis(self.sample.cpu_ms));
        let cpu_ms = cpu_time.as_millis() as u64;
        let interval_ms = age_ms.saturating_sub(self.cpu_read_ms.replace(age_ms).unwrap_or(0));
        self.cores = cpu_ms.saturating_sub(self.sample.cpu_ms) as f64 / interval_ms.max(1) as f64;
        let of_jobs =
            std::mem::take(&mut self.cpu_of_jobs).as_millis() as f64 / interval_ms.max(1) as f64;
        self.floor_cores = (self.cores - of_jobs).max(0.0);
        self.sample.cpu_ms = cpu_ms;
        self.plot(Point(age_ms, self.resident / MIB, cpu_ms));
        cpu_time
    }

    fn plot(&mut self, point: Point) {
        if self.profile.last().is_none_or(|last| point.0 >= last.0 + self.point_spacing_ms) {
            if self.profile.len() == MOST_POINTS {
                self.profile = self.profile.iter().copied().step_by(2).collect();
                self.point_spacing_ms = point.0 / (MOST_POINTS as u64 / 2);
            }
            self.profile.push(point);
        }
    }
}
