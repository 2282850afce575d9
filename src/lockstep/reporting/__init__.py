"""report.html, made from the files of run folders alone."""
