PRAGMA application_id = 1111969622;
PRAGMA user_version = 2;
CREATE TABLE builds (
  id INTEGER PRIMARY KEY AUTOINCREMENT,
  name TEXT NOT NULL,
  package TEXT NOT NULL,
  source TEXT NOT NULL,
  user INTEGER NOT NULL,
  ended_ms INTEGER NOT NULL,
  wait_ms INTEGER NOT NULL,
  granted_bytes INTEGER NOT NULL,
  was_declared INTEGER NOT NULL,
  offered_bytes INTEGER NOT NULL,
  offered_cores INTEGER NOT NULL,
  peak_bytes INTEGER NOT NULL,
  tmpfs_bytes INTEGER NOT NULL,
  largest_process_bytes INTEGER NOT NULL,
  large_processes INTEGER NOT NULL,
  was_thinned INTEGER NOT NULL,
  cores INTEGER NOT NULL,
  cpu_ms INTEGER NOT NULL,
  duration_ms INTEGER NOT NULL,
  frozen_ms INTEGER NOT NULL,
  outcome TEXT NOT NULL,
  profile TEXT NOT NULL,
  floor_bytes INTEGER NOT NULL DEFAULT 0,
  job_bytes INTEGER NOT NULL DEFAULT 0,
  jobs TEXT NOT NULL DEFAULT '[]',
  variant INTEGER NOT NULL DEFAULT 0,
  build_directory_bytes INTEGER NOT NULL DEFAULT 0,
  output_bytes INTEGER NOT NULL DEFAULT 0,
  vms INTEGER NOT NULL DEFAULT 0,
  alone_ms INTEGER NOT NULL DEFAULT 0,
  learned_from TEXT NOT NULL DEFAULT '',
  observed TEXT NOT NULL DEFAULT 'null'
);
CREATE INDEX builds_by_end ON builds (ended_ms);
INSERT INTO builds VALUES (
  41, 'hello-2.12', 'hello', 'nix', 1000, 1798200000000, 1500, 268435456, 1, 4294967296, 8,
  200000000, 4096, 90000000, 2, 1, 4, 61000, 32000, 700, 'out-of-memory', '[[0,0,0],[32000,190,61000]]',
  7000000, 90000000, '[{"program":"cc1","output":"a.c","peak_bytes":90000000,"half_way_bytes":60000000,"cpu_ms":1500}]', 77,
  73400320, 4096, 3, 20000, 'ssh://big', '{"memory":[{"from_ms":1,"to_ms":2,"total":9,"own":3}],"cores":[]}'
);
CREATE TABLE package_jobs (
  id INTEGER PRIMARY KEY,
  package TEXT NOT NULL,
  source TEXT NOT NULL,
  owner INTEGER NOT NULL,
  variant INTEGER NOT NULL,
  jobs TEXT NOT NULL,
  UNIQUE (package, source, owner, variant)
);
INSERT INTO package_jobs VALUES (
  1, 'hello', 'nix', 0, 77, '[{"program":"cc1","output":"a.c","peak_bytes":90000000,"half_way_bytes":60000000,"cpu_ms":1500}]'
);
