"""All that only the runs, configs and exports of earlier releases need."""
