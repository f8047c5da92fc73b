INSERT INTO pools VALUES ('partition', 'mig',
    '{"name": "mig", "pool": "lab", "owner": {"id": "uid:0", "name": "root"}, "request": null, "share": {"number": 1,
    "percent": 20, "memory_mib": 5120, "priority": "low", "policy": 1, "max_inst": 25, "lease": null},
    "created": 7258119701458, "serial": 1, "devices": [{"form": "mig_instance", "gpu": "0000:17:00.0", "vf": null,
    "parent": "0000:17:00.0", "uuid": "70a37666-2a07-56e3-9463-6e636195955d", "interface": "vfio",
    "type": "mig-2g.20gb", "type_name": "MIG 2g.20gb", "memory_mib": 20096, "start": 4, "stage": "made",
    "fault": null}], "groups": 1, "auto_reset": true, "relocatable": false, "operation": "idle", "errors": [],
    "auto_resets": 0, "last_auto_reset": null}');
INSERT INTO pools VALUES ('partition', 'mps',
    '{"name": "mps", "pool": "lab", "owner": {"id": "uid:0", "name": "root"}, "request": null, "share": {"number": 2,
    "percent": 30, "memory_mib": 1024, "priority": "high", "policy": 1, "max_inst": 25,
    "lease": {"duration": {"secs": 30, "nanos": 0}, "renewed": 7258119701527}}, "created": 7258119701527,
    "serial": 2, "devices": [{"form": "mps", "gpu": "0000:3b:00.0", "vf": null, "parent": "0000:3b:00.0",
    "uuid": "f8581de7-74bd-5e59-b1d3-6eb433517065", "interface": "vfio", "type": "mps", "type_name": "MPS",
    "memory_mib": 1024, "start": null, "stage": "made", "fault": null}], "groups": 1, "auto_reset": true,
    "relocatable": false, "operation": "idle", "errors": [], "auto_resets": 0,
    "last_auto_reset": null}');
INSERT INTO pools VALUES ('counters', '',
    '{"commits": 4, "requests": 0, "devices": 2}');
