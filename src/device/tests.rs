use std::collections::BTreeSet;
use std::fs;

use governor::config::Config;
use governor::device::DeviceNumber;
use governor::feature::Needs;

use super::*;

const UUID: &str = "GPU-5f3a1c20-77aa-4b0e-9c11-0a1b2c3d4e5f";

fn scan(files: &[(&str, &str)]) -> Discovery {
    let root = tempfile::tempdir().unwrap();
    for (path, contents) in files {
        let path = root.path().join(path.replace("PCI", "sys/bus/pci/devices"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }
    Discovery::scan(root.path())
}

fn gpu(vendor: Vendor, nodes: &[&str], uuid: Option<&str>) -> Gpu {
    Gpu { vendor, nodes: nodes.iter().map(PathBuf::from).collect(), uuid: uuid.map(str::to_owned) }
}

fn inventory(config: &str, gpus: Vec<Gpu>, earlier: &Inventory) -> Inventory {
    let config = Config::parse(Path::new("c.toml"), config.as_bytes()).unwrap();
    probe(&config.devices, &Discovery { gpus, ..Discovery::default() }, earlier)
}

fn memory_device(minor: u32) -> DeviceNumber {
    DeviceNumber { block: false, major: 1, minor }
}

#[test]
fn sysfs_shows_the_cards_of_all_three_vendors() {
    let found = scan(&[
        ("PCI/0000:00:02.0/vendor", "0x8086\n"),
        ("PCI/0000:00:02.0/drm/card0/dev", "226:0\n"),
        ("PCI/0000:00:02.0/drm/controlD64/dev", ""),
        ("PCI/0000:00:02.0/drm/renderD128/dev", "226:128\n"),
        ("PCI/0000:00:1f.6/vendor", "0x8086\n"),
        ("PCI/0000:03:00.0/vendor", "0x1002\n"),
        ("PCI/0000:03:00.0/unique_id", "8a1f00c2d3e4b5a6\n"),
        ("PCI/0000:03:00.0/drm/card1/dev", "226:1\n"),
        ("PCI/0000:03:00.0/drm/renderD129/dev", "226:129\n"),
        ("PCI/0000:05:00.0/vendor", "0x1a03\n"),
        ("PCI/0000:05:00.0/drm/card3/dev", "226:3\n"),
        ("PCI/0000:41:00.0/vendor", "0x10de\n"),
        ("PCI/0000:41:00.0/drm/renderD130/dev", "226:130\n"),
        ("PCI/0000:41:00.1/vendor", "0x10de\n"),
        ("PCI/0000:61:00.0/vendor", "0x10de\n"),
        (
            "proc/driver/nvidia/gpus/0000:41:00.0/information",
            &format!("Model: \t\t X\nGPU UUID: \t {UUID}\nDevice Minor: \t 1\n"),
        ),
        (
            "proc/driver/nvidia/gpus/0000:61:00.0/information",
            "GPU UUID: \t GPU-????????-????\nDevice Minor: \t 0\n",
        ),
        ("dev/kfd", ""),
        ("dev/nvidiactl", ""),
    ]);
    assert_eq!(
        found.gpus,
        [
            gpu(Vendor::Intel, &["/dev/dri/renderD128", "/dev/dri/card0"], None),
            gpu(
                Vendor::Amd,
                &["/dev/dri/renderD129", "/dev/dri/card1"],
                Some("GPU-8a1f00c2d3e4b5a6")
            ),
            gpu(Vendor::Nvidia, &["/dev/nvidia1", "/dev/dri/renderD130"], Some(UUID)),
            gpu(Vendor::Nvidia, &["/dev/nvidia0"], None),
        ]
    );
    assert_eq!(
        found.shared,
        [(Vendor::Nvidia, "/dev/nvidiactl".into()), (Vendor::Amd, "/dev/kfd".into())]
    );
}

#[test]
fn cdi_files_show_the_cards_of_all_three_vendors() {
    let nvidia = format!(
        "cdiVersion: 0.5.0\r\nkind: nvidia.com/gpu\r\ndevices:\r\n\
         - {{name: all, containerEdits: {{deviceNodes: [{{path: /dev/nvidia0}}, {{path: /dev/nvidia1}}]}}}}\r\n\
         - {{name: \"0\", containerEdits: {{deviceNodes: [{{path: /dev/nvidia0}}], hooks: [{{path: /bin/x}}]}}}}\r\n\
         - {{name: {UUID}, containerEdits: {{deviceNodes: [{{path: /dev/nvidia0}}]}}}}\r\n\
         - {{name: 1, containerEdits: {{deviceNodes: [{{path: /dev/nvidia1}}]}}}}\r\n\
         containerEdits:\r\n  deviceNodes: [{{path: /dev/nvidiactl}}]\r\n  \
         mounts: [{{hostPath: /opt/libcuda.so.1, containerPath: /usr/lib/libcuda.so.1, options: [ro]}}]\r\n"
    );
    let amd = r#"{"kind": "amd.com/gpu", "devices": [
        {"name": "0", "containerEdits": {"deviceNodes": [{"path": "/dev/kfd"}, {"path": "/dev/dri/renderD129"}]}},
        {"name": "1", "containerEdits": {"deviceNodes": [{"path": "/dev/kfd"}, {"path": "/dev/dri/renderD130"}]}}]}"#;
    let intel = "kind: intel.com/gpu\ndevices:\n- name: card0\n  containerEdits:\n    deviceNodes:\n    \
                 - {path: /dev/dri/renderD200, hostPath: /dev/dri/renderD128, type: c}\n";
    let found = scan(&[
        ("etc/cdi/amd.json", amd),
        ("etc/cdi/broken.json", "{"),
        ("etc/cdi/intel.yaml", intel),
        ("etc/cdi/other.yaml", "kind: example.org/fpga\ndevices: [{name: a}]"),
        ("var/run/cdi/nvidia.yaml", &nvidia),
        ("dev/kfd", ""),
        ("dev/nvidiactl", ""),
    ]);
    assert_eq!(
        found.gpus,
        [
            gpu(Vendor::Amd, &["/dev/dri/renderD129"], None),
            gpu(Vendor::Amd, &["/dev/dri/renderD130"], None),
            gpu(Vendor::Intel, &["/dev/dri/renderD128"], None),
            gpu(Vendor::Nvidia, &["/dev/nvidia0"], Some(UUID)),
            gpu(Vendor::Nvidia, &["/dev/nvidia1"], None),
        ]
    );
    assert_eq!(
        found.shared,
        [(Vendor::Nvidia, "/dev/nvidiactl".into()), (Vendor::Amd, "/dev/kfd".into())]
    );
    assert_eq!(
        found.paths,
        [(
            Vendor::Nvidia,
            ExtraPath {
                source: "/opt/libcuda.so.1".into(),
                target: "/usr/lib/libcuda.so.1".into()
            }
        )]
    );
    assert!(matches!(&found.problems[..], [problem] if problem.contains("broken.json is ignored")));
}

#[test]
fn a_library_of_a_cdi_file_comes_under_its_other_names_too() {
    let host = tempfile::tempdir().unwrap();
    let library = host.path().join("libcuda.so.550.54");
    fs::write(&library, "").unwrap();
    std::os::unix::fs::symlink("libcuda.so.550.54", host.path().join("libcuda.so.1")).unwrap();
    let file = format!(
        "kind: nvidia.com/gpu\ndevices: []\ncontainerEdits:\n  \
         mounts: [{{hostPath: {library:?}, containerPath: /lib/libcuda.so.550.54}}]\n  \
         hooks: [{{args: [hook, create-symlinks, --link, 'libcuda.so.1::/lib/libcuda.so', --link, '../card1::/dev/x', --link, '../libcuda.so.1::/lib/gbm/a.so']}}]"
    );
    let paths = scan(&[("etc/cdi/nvidia.yaml", &file)]).paths;
    assert!(paths.iter().all(|(_, path)| path.source == library));
    let targets = Vec::from_iter(paths.iter().map(|(_, path)| path.target.to_str().unwrap()));
    assert_eq!(
        targets,
        ["/lib/libcuda.so.550.54", "/lib/libcuda.so.1", "/lib/libcuda.so", "/lib/gbm/a.so"]
    );
}

#[test]
fn a_store_that_does_not_answer_takes_nothing_from_holders() {
    let farm = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("/gnu/store/absent/lib", farm.path().join("lib")).unwrap();
    let config = format!("[devices.gpu]\nshared = ['/dev/null']\npaths = [{:?}]", farm.path());
    let known = Device { closure: ["/gnu/store/libc".into()].into(), ..Device::default() };
    let earlier = Inventory { devices: [("gpu".to_owned(), known)].into() };
    let device = &inventory(&config, vec![], &earlier).devices["gpu"];
    assert!(device.closure_error.is_some());
    assert!(device.paths.iter().any(|path| path.target == Path::new("/gnu/store/libc")));
}

#[test]
fn rocm_gets_its_topology() {
    let found = scan(&[("sys/class/kfd/kfd", ""), ("sys/devices/virtual/kfd/kfd/topology/x", "")]);
    let targets =
        Vec::from_iter(found.paths.iter().map(|(of, it)| (*of, it.target.to_str().unwrap())));
    assert_eq!(
        targets,
        [(Vendor::Amd, "/sys/class/kfd"), (Vendor::Amd, "/sys/devices/virtual/kfd")]
    );
}

#[test]
fn a_card_that_is_split_is_said_to_be() {
    let problems =
        |path: &str| scan(&[(&format!("proc/driver/nvidia/capabilities/{path}"), "")]).problems;
    assert!(problems("gpu0/mig/gi1/access")[0].contains("MIG"));
    assert_eq!(problems("mig/config"), [""; 0]);
}

#[test]
fn a_grant_is_denied_every_governed_node_but_its_own() {
    let config = "[devices.gpu]\nunits = [['/dev/null'], ['/dev/zero']]\nshared = ['/dev/full']";
    let inventory = inventory(
        config,
        vec![gpu(Vendor::Nvidia, &["/dev/zero"], Some(UUID))],
        &Inventory::default(),
    );
    let access = |needs, groups: &[&str], keys: &[&str]| {
        inventory.access(
            &Needs::of(needs),
            &groups.iter().map(|group| group.to_string()).collect::<BTreeSet<_>>(),
            keys,
        )
    };
    let [null, zero, full] = [3, 5, 7].map(memory_device);
    assert_eq!(access("", &[], &[]).denied, [null, zero, full]);
    assert_eq!(access("gpu", &[], &[]).denied, [null, zero]);
    assert_eq!(access("test.gpu", &[], &[]).denied, [null, zero, full]);
    let inside = access("test.gpu:1", &["test"], &["/dev/zero"]);
    assert_eq!((inside.direct(), inside.denied), (vec![zero, full], vec![null]));
    assert_eq!(inside.environment["CUDA_VISIBLE_DEVICES"], UUID);
}

#[test]
fn a_proxied_node_is_denied_even_to_its_holder() {
    let inventory = inventory(
        "features = 'd:3'\n[devices.d]\nproxy = '/dev/null'",
        vec![],
        &Inventory::default(),
    );
    let access = inventory.access(&Needs::of("d:2"), &BTreeSet::new(), &[]);
    assert_eq!((access.nodes[0].handles, access.denied), (Some(2), vec![memory_device(3)]));
}

#[test]
fn a_bad_node_stops_only_what_needs_it() {
    let config = "[devices.gpu]\nunits = [['/dev/null'], ['/dev/absent']]\n[devices.odd]\nshared = ['/proc/version']";
    let inventory = inventory(config, vec![], &Inventory::default());
    let obstacle = |needs| inventory.obstacle_to(&Needs::of(needs));
    assert_eq!(obstacle("gpu:1 mem:1"), None);
    assert!(obstacle("gpu:1 test.gpu:1").unwrap().contains("/dev/absent is missing"));
    assert!(obstacle("odd").unwrap().contains("/proc/version is not a device node"));
    assert_eq!(inventory.faults().len(), 2);
}

#[test]
fn a_discovered_unit_keeps_its_place_while_it_is_away() {
    let config = "[devices.gpu]\ndiscover = ['amd']";
    let (first, second) =
        (gpu(Vendor::Amd, &["/dev/absent"], None), gpu(Vendor::Amd, &["/dev/null"], None));
    let before = inventory(
        config,
        vec![first, second.clone(), gpu(Vendor::Intel, &["/dev/zero"], None)],
        &Inventory::default(),
    );
    let after = inventory(config, vec![second], &before);
    assert_eq!(after.devices["gpu"].units().len(), 2);
    assert_eq!(
        after.working_units("gpu").map(|unit| unit.key.as_str()).collect::<Vec<_>>(),
        ["/dev/null"]
    );
}

#[test]
fn open_descriptors_are_seen() {
    let _open = [(); 2].map(|()| fs::File::open("/dev/full").unwrap());
    assert_eq!(open_handles(&[std::process::id()]).unwrap().get(&memory_device(7)), Some(&2));
}
