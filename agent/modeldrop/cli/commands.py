"""Every command, by task: where its function is under `modeldrop.cli`, and its line in the help."""

TASKS = {
    "Try a model on this machine": {
        "demo": ("demo.demo", "Run a broker and a device, and watch them update."),
        "predict": ("predict.predict", "Run a model on files."),
        "eval": ("evaluate.eval_", "Measure a model's accuracy on labelled data."),
        "inspect": ("compile.inspect", "Show a model's inputs, outputs and recipe."),
        "compile": ("compile.compile_", "Build a model for another runtime."),
        "bench": ("bench.bench", "Time a model on each runtime."),
    },
    "Set up a board": {
        "keygen": ("keygen.keygen", "Make a key that signs or encrypts."),
        "enroll": ("setup.enroll", "Make this board a device, as a system service."),
        "run": ("run.run", "Be a device, in the foreground."),
        "doctor": ("setup.doctor", "Check a board and its broker."),
    },
    "Deploy models": {
        "push": ("deploy.push", "Sign a model and send it to devices."),
        "rollout": ("rollouts.rollout", "Push in waves, and roll back if one fails."),
        "promote": ("rollouts.promote", "Give the canaries' release to more devices."),
        "rollback": ("deploy.rollback", "Go back to an earlier release."),
        "remove": ("deploy.remove", "Take a model off devices."),
        "withdraw": ("deploy.withdraw", "Take back one target's deployment."),
    },
    "Send jobs": {
        "infer": ("infer.infer", "Run a model on a device."),
        "captures": ("captures.captures", "Save the inputs that devices were unsure of."),
    },
    "Watch the fleet": {
        "status": ("status.status", "Show each device, its models and its trouble."),
        "dashboard": ("dashboard.dashboard", "Serve a live page, and metrics."),
        "events": ("admin.events", "Print what happens, as lines of JSON."),
        "history": ("admin.history", "Show a model's releases."),
    },
    "Manage boards from afar": {
        "trust": ("trust.trust", "Add and revoke keys."),
        "configure": ("configure.configure", "Change settings."),
        "logs": ("remote.logs", "Read a device's log."),
        "restart": ("remote.restart", "Restart a device's daemon."),
    },
    "Keep the fleet in files": {
        "plan": ("fleet_file.plan", "Compare the broker with a fleet file."),
        "apply": ("fleet_file.apply", "Bring the broker to a fleet file."),
        "export": ("bundles.export", "Write the broker's documents and models to a bundle."),
        "import": ("bundles.import_", "Publish a bundle."),
        "sign": ("bundles.sign", "Add a signature to a bundle."),
    },
    "Clean up the broker": {
        "prune": ("deploy.prune", "Delete the blobs that no deployment needs."),
        "forget": ("admin.forget", "Clear a retired device's reports."),
    },
}
COMMANDS = {name: entry for commands in TASKS.values() for name, entry in commands.items()}
