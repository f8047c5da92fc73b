PRAGMA user_version = 1;
CREATE TABLE history (
    id INTEGER PRIMARY KEY AUTOINCREMENT, time TEXT NOT NULL, who TEXT NOT NULL, why TEXT NOT NULL, job TEXT,
    gpu TEXT, definition TEXT, outcome TEXT NOT NULL, changes TEXT NOT NULL, problems TEXT NOT NULL, owner TEXT
);
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, type TEXT NOT NULL, finished INTEGER NOT NULL,
    job TEXT NOT NULL
);
CREATE TABLE pools (kind TEXT NOT NULL, key TEXT NOT NULL, entry TEXT NOT NULL, PRIMARY KEY (kind, key));
INSERT INTO history VALUES (
    1, '2026-12-01T10:00:00.000Z', 'alice as root', 'apply', NULL, '0000:17:00.0', '/etc/vgpuctl/config.toml:1',
    'failed', '["enable 20 VFs"]', '[{"kind": "failed", "code": "driver-refused", "message": "m", "remedy": "r"}]',
    NULL
);
INSERT INTO jobs VALUES (1, '11111111-1111-4111-8111-111111111111', 'GpuSwitchMode', 1, '{
    "id": "11111111-1111-4111-8111-111111111111", "who": "client ci", "task": {"switch": "DDA"}, "mode": "Validate",
    "started": "2026-12-01T10:01:00.000Z", "ended": "2026-12-01T10:01:01.000Z", "problems": [],
    "steps": [{
        "gpu": "0000:17:00.0", "status": "Failed", "started": "2026-12-01T10:01:00.000Z",
        "ended": "2026-12-01T10:01:01.000Z", "changes": [], "begun": 0, "definition": null, "earlier": null,
        "is_written": false,
        "problems": [{"kind": "blocked", "code": "device-held", "message": "m", "remedy": "r"}]
    }]
}');
INSERT INTO jobs VALUES (2, '22222222-2222-4222-8222-222222222222', 'GpuCreatePartition', 0, '{
    "id": "22222222-2222-4222-8222-222222222222", "who": "root", "task": {"cut": {"count": 4, "series": "C"}},
    "mode": "Deploy", "started": "2026-12-01T10:02:00.000Z", "ended": null, "problems": [],
    "steps": [{
        "gpu": "0000:65:00.0", "status": "InProgress", "started": "2026-12-01T10:02:00.000Z", "ended": null,
        "changes": [{"action": "enable_vfs", "count": 20}], "begun": 0, "problems": [], "earlier": null,
        "is_written": false,
        "definition": "[[vgpu_definitions]]\npci_address = \"0000:65:00.0\"\nequal_vgpus = 4\nseries = \"C\"\n"
    }]
}');
