"""What a hospital decides, and its record of what has left: approvals, the ledger, the audit log and status."""
