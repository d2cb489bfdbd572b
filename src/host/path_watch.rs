//! Notices when paths are written, replaced, created or removed, whether or not they exist yet.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::StreamExt;
use inotify::{EventMask, EventStream, Inotify, WatchDescriptor, WatchMask};

/// An editor saves in several steps, and a driver makes several nodes.
const QUIET_PERIOD: Duration = Duration::from_millis(150);

pub struct PathWatch {
    events: EventStream<[u8; 4096]>,
    paths: Vec<PathBuf>,
    /// Each watched directory, with the name that matters in it. No name stands for all of them.
    entries: HashMap<WatchDescriptor, Vec<(PathBuf, Option<PathBuf>)>>,
    unreported_change: bool,
}

impl PathWatch {
    pub fn new(paths: Vec<PathBuf>) -> io::Result<Self> {
        let events = Inotify::init()?.into_event_stream([0u8; 4096])?;
        let mut watch = Self { events, paths, entries: HashMap::new(), unreported_change: false };
        watch.arm();
        Ok(watch)
    }

    /// In place of those so far.
    pub fn follow(&mut self, paths: Vec<PathBuf>) {
        self.paths = paths;
        self.arm();
    }

    /// Returns once a change has settled.
    pub async fn changed(&mut self) -> io::Result<()> {
        while !self.unreported_change {
            self.unreported_change = self.next_event_matters().await?;
        }
        let mut settled = tokio::time::Instant::now() + QUIET_PERIOD;
        while let Ok(matters) = tokio::time::timeout_at(settled, self.next_event_matters()).await {
            if matters? {
                settled = tokio::time::Instant::now() + QUIET_PERIOD;
            }
        }
        self.unreported_change = false;
        self.arm();
        Ok(())
    }

    /// Watches every directory on the way to each path, and to where its links lead.
    fn arm(&mut self) {
        let changes =
            WatchMask::CLOSE_WRITE | WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE;
        let mask = changes | WatchMask::ONLYDIR;
        let resolved: Vec<PathBuf> = self.paths.iter().flat_map(|it| it.canonicalize()).collect();
        self.entries.clear();
        for path in self.paths.iter().chain(&resolved) {
            let on_the_way = path.ancestors().filter_map(|it| Some((it.parent()?, it.file_name())));
            for (directory, name) in on_the_way.chain([(path.as_path(), None)]) {
                let name = name.map(PathBuf::from);
                if let Ok(watch) = self.events.watches().add(directory, mask) {
                    self.entries.entry(watch).or_default().push((directory.to_owned(), name));
                }
            }
        }
    }

    async fn next_event_matters(&mut self) -> io::Result<bool> {
        let event = self.events.next().await.ok_or(io::ErrorKind::UnexpectedEof)??;
        let Some(name) = event.name.as_deref().map(Path::new) else {
            return Ok(event.mask.contains(EventMask::Q_OVERFLOW));
        };
        let mut watched = self.entries.get(&event.wd).into_iter().flatten();
        let found = watched.find(|(_, wanted)| wanted.as_deref().is_none_or(|it| it == name));
        let Some((directory, _)) = found else { return Ok(false) };
        // For a plain file, the close after a write counts, and its creation does not, since it is
        // still empty. For anything else, such as a device node, a write does not count.
        let is_file = directory.join(name).symlink_metadata().is_ok_and(|entry| entry.is_file());
        Ok(!event.mask.contains(if is_file { EventMask::CREATE } else { EventMask::CLOSE_WRITE }))
    }
}
