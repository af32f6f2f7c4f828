"""What every layer needs: errors, seeds, atomic files, progress and hardware."""
