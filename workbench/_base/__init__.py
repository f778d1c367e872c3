"""What any part may use: errors, files, jobs, display and child processes."""
